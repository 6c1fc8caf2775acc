/* `from module import names`, for C. */
#ifndef COVEY_PYTHON_IMPORTS_H
#define COVEY_PYTHON_IMPORTS_H

#include <Python.h>
#include <stdbool.h>

typedef struct wanted_name {
  const char *name; /* Null ends a list. */
  PyObject **slot;
} wanted_name;

/* Other threads may run meanwhile, so callers publish nothing before all of it is there. */
static inline bool import_names(const char *module_name, const wanted_name *wanted) {
  PyObject *module = PyImport_ImportModule(module_name);
  bool ok = module != NULL;
  for (; ok && wanted->name; wanted++) {
    *wanted->slot = PyObject_GetAttrString(module, wanted->name);
    ok = *wanted->slot != NULL;
  }
  Py_XDECREF(module);
  return ok;
}

#endif

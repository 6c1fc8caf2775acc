/* What each operation adds to the module. _native.pyi has the functions' signatures. */
#ifndef COVEY_PYTHON_OPERATIONS_H
#define COVEY_PYTHON_OPERATIONS_H

#include <Python.h>
#include <stdbool.h>

bool gemm_add_to(PyObject *module);
bool plan_add_to(PyObject *module);
bool table_add_to(PyObject *module);
bool ragged_add_to(PyObject *module);
bool attention_add_to(PyObject *module);
bool kvcache_add_to(PyObject *module);
bool moe_add_to(PyObject *module);
bool lora_add_to(PyObject *module);
bool quantize_add_to(PyObject *module);

/* Defines a function of the module that returns function(values, value_count, ...). */
#define DEFINE_ENTRY(name, function, ...)                                                          \
  static PyObject *name(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {       \
    (void)module;                                                                                  \
    return function(values, value_count, __VA_ARGS__);                                             \
  }

/* The middle of such a function's PyMethodDef. */
#define FASTCALL(name) (PyCFunction)(void (*)(void))(name), METH_FASTCALL

#endif

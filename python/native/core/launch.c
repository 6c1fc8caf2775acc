#include "native/core/launch.h"

bool launch_refuse(covey_status status, bool has_lists) {
  if (PyErr_Occurred() || (status != COVEY_INVALID_ARGUMENT && status != COVEY_UNSUPPORTED))
    return check_status(status);
  /* Unlike PyUnicode_FromString, this takes a message that was cut within a character. */
  PyObject *message = PyUnicode_FromFormat("%s", covey_last_error());
  PyObject *wording = message ? PyImport_ImportModule("covey._wording") : NULL;
  PyObject *reworded = wording ? PyObject_CallMethod(wording, "in_python_names", "OO", message,
                                                     has_lists ? Py_True : Py_False)
                               : NULL;
  if (reworded) PyErr_SetObject(PyExc_ValueError, reworded);
  Py_XDECREF(reworded);
  Py_XDECREF(wording);
  Py_XDECREF(message);
  return false;
}

/* Makes a built-in function of a generator function. See `frameless` in native.py. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

/* Raise the current error inside the generator, and resume it as PyIter_Send does. */
static PySendResult throw_into(PyObject *generator, PyObject **yielded) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    *yielded = PyObject_CallMethod(generator, "throw", "(O)", error);
    Py_XDECREF(type), Py_XDECREF(error), Py_XDECREF(traceback);
    return *yielded ? PYGEN_NEXT : PYGEN_ERROR;
}

static PyObject *drive(PyObject *function, PyObject *args, PyObject *kwargs) {
    PyObject *generator = PyObject_Call(function, args, kwargs), *yielded = NULL;
    if (!generator)
        return NULL;
    PySendResult state = PyIter_Send(generator, Py_None, &yielded);
    while (state == PYGEN_NEXT) {
        PyObject *outcome = PyObject_CallNoArgs(yielded);
        Py_DECREF(yielded);
        state = outcome ? PyIter_Send(generator, outcome, &yielded) : throw_into(generator, &yielded);
        Py_XDECREF(outcome);
    }
    Py_DECREF(generator);
    return yielded;
}

PyObject *frameless(PyObject *function) {
    static PyMethodDef method = {"native", (PyCFunction)drive, METH_VARARGS | METH_KEYWORDS};
    return PyCFunction_NewEx(&method, function, NULL);
}

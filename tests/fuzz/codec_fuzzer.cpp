// SPDX-License-Identifier: Apache-2.0
// Fuzzes the decoder of Python objects. It embeds an interpreter, in which codec_target.py gives
// each input to the instrumented native module.
#include <Python.h>

#include "fuzz.hpp"

// An interpreter never frees some of its memory. The target looks for leaked storages itself.
extern "C" __attribute__((visibility("default"))) const char* __asan_default_options() {
  return "detect_leaks=0";
}

namespace tensorlease::fuzz {

namespace {

PyObject* checked(PyObject* result) {
  if (result == nullptr) PyErr_Print();
  require(result != nullptr, "the target raises nothing");
  return result;
}

PyObject* import_target() {
  // With malloc in place of Python's allocator, ASan sees each object.
  require(setenv("PYTHONMALLOC", "malloc", 1) == 0 && setenv("PYTHONPATH", FUZZ_PYTHONPATH, 1) == 0,
          "the environment can be set");
  PyConfig config;
  PyConfig_InitPythonConfig(&config);
  config.install_signal_handlers = 0;
  config.write_bytecode = 0;
  config.use_hash_seed = 1;
  PyStatus status = PyConfig_SetBytesString(&config, &config.program_name, FUZZ_PYTHON);
  if (PyStatus_Exception(status) == 0) status = Py_InitializeFromConfig(&config);
  PyConfig_Clear(&config);
  if (PyStatus_Exception(status) != 0) Py_ExitStatusException(status);
  return checked(PyImport_ImportModule("codec_target"));
}

PyObject* target() {
  static PyObject* const module = import_target();
  return module;
}

}  // namespace

void test_one(std::string_view input) {
  PyObject* module = target();
  PyObject* bytes =
      checked(PyBytes_FromStringAndSize(input.data(), static_cast<Py_ssize_t>(input.size())));
  Py_DECREF(checked(PyObject_CallMethod(module, "test_one", "N", bytes)));
}

std::vector<std::string> seeds() {
  PyObject* list = checked(PyObject_CallMethod(target(), "seeds", nullptr));
  std::vector<std::string> inputs;
  for (Py_ssize_t index = 0; index < PyList_Size(list); ++index) {
    PyObject* seed = PyList_GetItem(list, index);
    inputs.emplace_back(PyBytes_AsString(seed), PyBytes_Size(seed));
  }
  Py_DECREF(list);
  return inputs;
}

}  // namespace tensorlease::fuzz

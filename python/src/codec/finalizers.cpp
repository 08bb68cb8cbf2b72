// SPDX-License-Identifier: Apache-2.0
// Visiting the objects that one reference keeps alive.
#include "codec/finalizers.hpp"

#include <unordered_map>
#include <vector>

namespace tensorlease::python {

namespace {

struct Names {
  nb::object count_weak_references = nb::module_::import_("weakref").attr("getweakrefcount");
  nb::object base = checked(PyUnicode_InternFromString("base"));
};

// An object is doomed once doomed objects account for all its references.
struct Doomed {
  void note_reference(PyObject* object) {
    if (Py_REFCNT(object) == 1 || ++references[object] == Py_REFCNT(object)) {
      unvisited.push_back(object);
    }
  }

  std::unordered_map<PyObject*, Py_ssize_t> references;
  std::vector<PyObject*> unvisited;
};

}  // namespace

bool would_run_finalizers(nb::handle root) {
  const auto& names = load_once<Names>();
  Doomed doomed{{}, {root.ptr()}};
  while (!doomed.unvisited.empty()) {
    const nb::handle object = doomed.unvisited.back();
    doomed.unvisited.pop_back();
    const PyTypeObject& type = *Py_TYPE(object.ptr());
    if (type.tp_finalize != nullptr || type.tp_del != nullptr) return true;
    if (type.tp_weaklistoffset != 0 && nb::cast<int>(names.count_weak_references(object)) != 0) {
      return true;
    }
    if (PyObject_IS_GC(object.ptr()) != 0) {
      const auto visit = [](PyObject* referent, void* state) {
        static_cast<Doomed*>(state)->note_reference(referent);
        return 0;
      };
      type.tp_traverse(object.ptr(), visit, &doomed);
    } else if (std::string_view(type.tp_name) == "numpy.ndarray") {
      // The array goes on holding its base.
      PyObject* base = nb::object(object.attr(names.base)).ptr();
      doomed.note_reference(base);
    }
  }
  return false;
}

}  // namespace tensorlease::python

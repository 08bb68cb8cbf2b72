// SPDX-License-Identifier: Apache-2.0
// Visiting the objects that one reference keeps alive.
#include "codec/finalizers.hpp"

#include <unordered_map>
#include <vector>

#include "type_info.hpp"

namespace tensorlease::python {

namespace {

struct Names {
  nb::object count_weak_references = nb::module_::import_("weakref").attr("getweakrefcount");
  nb::object base = checked(PyUnicode_InternFromString("base"));
};

bool is_collectable(nb::handle object) noexcept {
  const auto is_gc = slot_of<inquiry>(object.type(), Py_tp_is_gc);
  return has_flag(object.type(), Py_TPFLAGS_HAVE_GC) &&
         (is_gc == nullptr || is_gc(object.ptr()) != 0);
}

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
  // Another thread could change an object that has another reference while it is visited.
  if (Py_REFCNT(root.ptr()) != 1) return true;
  const auto& names = load_once<Names>();
  Doomed doomed{{}, {root.ptr()}};
  while (!doomed.unvisited.empty()) {
    const nb::handle object = doomed.unvisited.back();
    doomed.unvisited.pop_back();
    const nb::handle type = object.type();
    if (slot_of(type, Py_tp_finalize) != nullptr || slot_of(type, Py_tp_del) != nullptr)
      return true;
    if (weak_list_offset(type) != 0 && nb::cast<int>(names.count_weak_references(object)) != 0) {
      return true;
    }
    if (is_collectable(object)) {
      const auto visit = [](PyObject* referent, void* state) {
        static_cast<Doomed*>(state)->note_reference(referent);
        return 0;
      };
      slot_of<traverseproc>(type, Py_tp_traverse)(object.ptr(), visit, &doomed);
    } else if (immutable_type_name(type) == "numpy.ndarray") {
      // The array goes on holding its base.
      PyObject* base = nb::object(object.attr(names.base)).ptr();
      doomed.note_reference(base);
    }
  }
  return false;
}

}  // namespace tensorlease::python

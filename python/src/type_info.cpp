// SPDX-License-Identifier: Apache-2.0
// Reading a class: through the descriptors of `type` on the stable ABI, and otherwise directly.
#include "type_info.hpp"

#include <string>
#include <unordered_map>

namespace tensorlease::python {

#ifdef Py_LIMITED_API

namespace {

// An attribute that every class has. A metaclass cannot override it here.
class TypeMember {
 public:
  explicit TypeMember(const char* name)
      : descriptor_(nb::handle(&PyType_Type).attr("__dict__")[name]),
        get_(slot_of<descrgetfunc>(descriptor_.type(), Py_tp_descr_get)) {}

  [[nodiscard]] nb::object of(nb::handle type) const {
    return checked(get_(descriptor_.ptr(), type.ptr(), nullptr));
  }
  [[nodiscard]] Py_ssize_t number_of(nb::handle type) const {
    return PyLong_AsSsize_t(of(type).ptr());
  }

 private:
  nb::object descriptor_;
  descrgetfunc get_;
};

struct TypeMembers {
  TypeMember basic_size{"__basicsize__"};
  TypeMember dict{"__dict__"};
  TypeMember dict_offset{"__dictoffset__"};
  TypeMember item_size{"__itemsize__"};
  TypeMember mro{"__mro__"};
  TypeMember weak_list_offset{"__weakrefoffset__"};
};

const TypeMembers& members() { return load_once<TypeMembers>(); }

struct ImmutableType {
  nb::object type;
  std::string name;
  nb::object dict;
};

// The stable ABI always has a GIL, which guards this table. Its entries are never removed.
const ImmutableType& describe_immutable(nb::handle type) {
  static auto* const known = new std::unordered_map<const PyObject*, ImmutableType>;
  if (const auto found = known->find(type.ptr()); found != known->end()) return found->second;
  const nb::object module = nb::getattr(type, "__module__", nb::none());
  ImmutableType described{
      nb::borrow(type),
      printable(nb::str(module)) + '.' + printable(checked(PyType_GetName(as_type(type)))),
      nb::handle(&PyDict_Type)(members().dict.of(type))};
  return known->emplace(type.ptr(), std::move(described)).first->second;
}

}  // namespace

std::string_view immutable_type_name(nb::handle type) {
  if (!has_flag(type, Py_TPFLAGS_IMMUTABLETYPE)) return {};
  return describe_immutable(type).name;
}

Py_ssize_t basic_size(nb::handle type) { return members().basic_size.number_of(type); }
Py_ssize_t item_size(nb::handle type) { return members().item_size.number_of(type); }
Py_ssize_t dict_offset(nb::handle type) { return members().dict_offset.number_of(type); }
Py_ssize_t weak_list_offset(nb::handle type) { return members().weak_list_offset.number_of(type); }

TypeAttributes::TypeAttributes(nb::handle type) : type_(type) {
  const nb::object order = members().mro.of(type);
  if (order.is_none()) return;  // The class is still being made.
  for (const nb::handle base : nb::borrow<nb::tuple>(order)) {
    dicts_.push_back(has_flag(base, Py_TPFLAGS_IMMUTABLETYPE)
                         ? describe_immutable(base).dict
                         : checked(PyObject_GenericGetDict(base.ptr(), nullptr)));
  }
}

nb::object TypeAttributes::inherited(nb::handle name) const {
  for (const nb::object& dict : dicts_) {
    if (nb::object found = dict_item(dict, name); found.is_valid()) return found;
  }
  return {};
}

#else

std::string_view immutable_type_name(nb::handle type) {
  return has_flag(type, Py_TPFLAGS_IMMUTABLETYPE) ? as_type(type)->tp_name : "";
}

Py_ssize_t basic_size(nb::handle type) { return as_type(type)->tp_basicsize; }
Py_ssize_t item_size(nb::handle type) { return as_type(type)->tp_itemsize; }
Py_ssize_t dict_offset(nb::handle type) { return as_type(type)->tp_dictoffset; }
Py_ssize_t weak_list_offset(nb::handle type) { return as_type(type)->tp_weaklistoffset; }

TypeAttributes::TypeAttributes(nb::handle type) : type_(type) {}

nb::object TypeAttributes::inherited(nb::handle name) const {
#ifdef Py_GIL_DISABLED
  return nb::steal(_PyType_LookupRef(as_type(type_), name.ptr()));
#else
  return nb::borrow(_PyType_Lookup(as_type(type_), name.ptr()));
#endif
}

#endif

nb::object TypeAttributes::own(nb::handle name) const {
  return dict_item(checked(PyObject_GenericGetDict(type_.ptr(), nullptr)), name);
}

}  // namespace tensorlease::python

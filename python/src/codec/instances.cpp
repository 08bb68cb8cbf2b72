// SPDX-License-Identifier: Apache-2.0
// The rules by which pickle saves and restores an instance, for the classes that leave them alone.
#include "codec/instances.hpp"

#include <algorithm>
#include <array>

#include "codec/names.hpp"
#include "type_info.hpp"

namespace tensorlease::python {

namespace {

// These classes are written in C, and reduce an instance to a call of the class.
constexpr std::array<std::string_view, 6> called_classes{"datetime.date",     "datetime.datetime",
                                                         "datetime.time",     "datetime.timedelta",
                                                         "datetime.timezone", "decimal.Decimal"};

// An instance with more attributes is left to the pickler at once, since the walk would give up.
constexpr Py_ssize_t most_attributes = 4096;

nb::object inherited(nb::handle type, nb::handle name) {
  return TypeAttributes(type).inherited(name);
}

bool has_generic_getattr(nb::handle type) noexcept {
  return slot_of<getattrofunc>(type, Py_tp_getattro) == PyObject_GenericGetAttr;
}

bool has_new_of_object(nb::handle type) noexcept {
  return slot_of(type, Py_tp_new) == slot_of(&PyBaseObject_Type, Py_tp_new);
}

// The names that pickle looks up, and the standard library's objects that it may find there.
struct Standard {
  nb::object class_name = intern_name("__class__");
  nb::object code = intern_name("__code__");
  nb::object dataclass_fields = intern_name("__dataclass_fields__");
  nb::object dict = intern_name("__dict__");
  nb::object dumps = intern_name("dumps");
  nb::object field_type = intern_name("_field_type");
  nb::object find_class_event = intern_name("pickle.find_class");
  nb::object func = intern_name("__func__");
  nb::object getnewargs = intern_name("__getnewargs__");
  nb::object getnewargs_ex = intern_name("__getnewargs_ex__");
  nb::object getstate = intern_name("__getstate__");
  nb::object module = intern_name("__module__");
  nb::object name = intern_name("name");
  nb::object qualname = intern_name("__qualname__");
  nb::object reduce = intern_name("__reduce__");
  nb::object reduce_ex = intern_name("__reduce_ex__");
  nb::object setstate = intern_name("__setstate__");
  nb::object slotnames = intern_name("__slotnames__");
  nb::object slots = intern_name("__slots__");

  nb::object object_class = inherited(&PyBaseObject_Type, class_name);
  nb::object object_getstate = inherited(&PyBaseObject_Type, getstate);
  nb::object object_reduce = inherited(&PyBaseObject_Type, reduce);
  nb::object object_reduce_ex = inherited(&PyBaseObject_Type, reduce_ex);

  nb::object audit = nb::module_::import_("sys").attr("audit");
  nb::object function_type = nb::module_::import_("types").attr("FunctionType");
  nb::object method_type = nb::module_::import_("types").attr("MethodType");

  nb::handle rules = callbacks::pickle_rules.get();
  nb::object forking_pickler = rules.attr("ForkingPickler");
  nb::object stock_dumps = rules.attr("STOCK_DUMPS");
  nb::object enum_reduce_ex = rules.attr("ENUM_REDUCE_EX");
  nb::object named_tuple_getnewargs_code = rules.attr("NAMED_TUPLE_GETNEWARGS_CODE");
  nb::object dataclass_getstate = rules.attr("DATACLASS_GETSTATE");
  nb::object dataclass_setstate = rules.attr("DATACLASS_SETSTATE");
  nb::object ordinary_field_type = rules.attr("ORDINARY_FIELD_TYPE");
};

const Standard& standard() { return load_once<Standard>(); }

// Returns a list of the names of a dataclass's fields, or null if the class is unusual.
nb::object field_names(const TypeAttributes& attributes) {
  const nb::object fields = attributes.inherited(standard().dataclass_fields);
  if (!fields.is_valid() || !PyDict_CheckExact(fields.ptr())) return {};
  nb::list names;
  for (DictItems items(fields); const auto item = items.next();) {
    const nb::handle field = item->second;
    const nb::object kind = optional_attribute(field, standard().field_type);
    const nb::object name = optional_attribute(field, standard().name);
    if (!kind.is_valid() || !name.is_valid()) return {};
    if (kind.is(standard().ordinary_field_type)) names.append(name);
  }
  return names;
}

// Returns whether an instance has nothing but a dict, weak references and this many slots. Pickle
// refuses an instance that is larger, since it has state that only C code knows.
bool has_only_slots(nb::handle type, std::size_t slot_count) {
  if (item_size(type) != 0 || has_flag(type, Py_TPFLAGS_LIST_SUBCLASS | Py_TPFLAGS_DICT_SUBCLASS)) {
    return false;
  }
  const std::size_t words = (basic_size(type) - sizeof(PyObject)) / sizeof(PyObject*);
  return words <= slot_count || words <= slot_count + (dict_offset(type) > 0 ? 1 : 0) +
                                             (weak_list_offset(type) > 0 ? 1 : 0);
}

bool is_named_tuple(nb::handle type, nb::handle getnewargs) {
  const Standard& known = standard();
  return getnewargs.type().is(known.function_type) &&
         known.named_tuple_getnewargs_code.is(getnewargs.attr(known.code)) &&
         has_flag(type, Py_TPFLAGS_TUPLE_SUBCLASS) &&
         slot_of(type, Py_tp_iter) == slot_of(&PyTuple_Type, Py_tp_iter);
}

// Returns how pickle treats a class, whatever its name. Sets `member_names` if it has members.
Pickling pickling_of(nb::handle type, nb::object& member_names) {
  const Standard& known = standard();
  if (const std::string_view name = immutable_type_name(type); !name.empty()) {
    const bool is_called = std::ranges::find(called_classes, name) != called_classes.end();
    return is_called ? Pickling::call : Pickling::other;
  }
  const TypeAttributes attributes(type);
  const nb::object reduce_ex = attributes.inherited(known.reduce_ex);
  if (reduce_ex.is(known.enum_reduce_ex)) return Pickling::call;
  if (!reduce_ex.is(known.object_reduce_ex) || slot_of(type, Py_tp_new) == nullptr ||
      !has_generic_getattr(type) || !known.object_reduce.is(attributes.inherited(known.reduce)) ||
      !known.object_class.is(attributes.inherited(known.class_name)) ||
      attributes.inherited(known.getnewargs_ex).is_valid()) {
    return Pickling::other;
  }

  const nb::object getstate = attributes.inherited(known.getstate);
  const nb::object getnewargs = attributes.inherited(known.getnewargs);
  if (getstate.is(known.dataclass_getstate) && !getnewargs.is_valid() && has_new_of_object(type)) {
    member_names = field_names(attributes);
    return member_names.is_valid() ? Pickling::fields : Pickling::other;
  }
  if (!getstate.is(known.object_getstate)) return Pickling::other;

  // The pickler lists a class's slots under this name when it meets the first instance.
  const nb::object slot_names = attributes.own(known.slotnames);
  if (slot_names.is_valid() ? !PyList_CheckExact(slot_names.ptr())
                            : attributes.inherited(known.slots).is_valid()) {
    return Pickling::other;
  }
  member_names = slot_names;
  if (getnewargs.is_valid()) {
    return is_named_tuple(type, getnewargs) ? Pickling::named_tuple : Pickling::other;
  }
  const bool is_plain = has_only_slots(type, slot_names.is_valid() ? nb::len(slot_names) : 0);
  return is_plain ? Pickling::attributes : Pickling::other;
}

void take_items(nb::handle tuple, Values& values) {
  for (Py_ssize_t index = 0; index < Py_SIZE(tuple.ptr()); ++index) {
    values.push_back(nb::borrow(PyTuple_GetItem(tuple.ptr(), index)));
  }
}

bool take_call(nb::handle instance, Values& arguments) {
  const Standard& known = standard();
  const nb::object method = instance.attr(known.reduce_ex);
  const bool is_standard = method.type().is(known.method_type)
                               ? known.enum_reduce_ex.is(method.attr(known.func))
                               : dict_offset(instance.type()) == 0;
  if (!is_standard) return false;
  // These classes give the same reduction under protocols 4 and 5.
  const nb::object reduction = method(4);
  if (!PyTuple_CheckExact(reduction.ptr())) return false;
  Values items;
  take_items(reduction, items);
  const bool has_no_state = items.size() == 2 || (items.size() == 3 && items[2].is_none());
  if (!has_no_state || !items[0].is(instance.type()) || !PyTuple_CheckExact(items[1].ptr())) {
    return false;
  }
  take_items(items[1], arguments);
  return true;
}

bool take_attributes(nb::handle instance, Attributes& attributes) {
  if (dict_offset(instance.type()) == 0) return true;
  const nb::object dict = checked(PyObject_GenericGetDict(instance.ptr(), nullptr));
  // If something else refers to the dict, its values may occur twice with one reference each.
  if (!PyDict_CheckExact(dict.ptr()) || Py_REFCNT(dict.ptr()) > 2) return false;
  if (PyDict_Size(dict.ptr()) > most_attributes) return false;
  for (DictItems items(dict); auto item = items.next();) {
    auto& [name, value] = *item;
    if (!PyUnicode_CheckExact(name.ptr())) return false;
    // Pickle would call a `__getstate__` or the like that only this instance has.
    if (const auto text = utf8(name); !text || text->starts_with("__")) return false;
    attributes.push_back({std::move(name), std::move(value)});
  }
  return true;
}

// Takes the slots of these names that have a value. Returns false if a name is not that of a slot.
bool take_slots(nb::handle instance, nb::handle names, Attributes& slots) {
  const auto type = nb::borrow(instance.type());
  const TypeAttributes attributes(type);
  for (Py_ssize_t index = 0; index < PyList_Size(names.ptr()); ++index) {
    nb::object name = list_item(names, index);
    if (!name.is_valid() || !PyUnicode_CheckExact(name.ptr())) return false;
    const nb::object descriptor = attributes.inherited(name);
    if (!descriptor.is_valid() || !descriptor.type().is(&PyMemberDescr_Type)) return false;
    if (nb::object value = optional_attribute(instance, name); value.is_valid()) {
      slots.push_back({std::move(name), std::move(value)});
    }
  }
  return true;
}

// Returns whether pickle would find this instance's `__setstate__`, or its lack, on its class.
bool has_setstate_of_class(nb::handle instance, nb::handle expected) {
  const nb::handle type = instance.type();
  // Only a `__new__` of the program can have given the instance attributes.
  return has_generic_getattr(type) && has_new_of_object(type) &&
         expected.is(inherited(type, standard().setstate));
}

nb::object dict_of(const Attributes& attributes) {
  nb::dict dict;
  for (const auto& [name, value] : attributes) dict[name] = value;
  return dict;
}

}  // namespace

bool has_registered_reducer(nb::handle type) {
  PyObject* tables = callbacks::reducer_tables.get().ptr();
  for (Py_ssize_t index = 0; index < Py_SIZE(tables); ++index) {
    const int found = PySequence_Contains(PyTuple_GetItem(tables, index), type.ptr());
    if (found < 0) throw nb::python_error();
    if (found != 0) return true;
  }
  return false;
}

bool is_forking_pickler_replaced() {
  const Standard& known = standard();
  return !known.stock_dumps.is(inherited(known.forking_pickler, known.dumps));
}

ClassPlan plan_class(nb::handle type) {
  ClassPlan plan;
  plan.pickling = pickling_of(type, plan.member_names);
  if (plan.pickling == Pickling::other) return {};
  // The class is pickled too, as an instance of its metaclass.
  if (!PyType_CheckExact(type.ptr()) && has_registered_reducer(type.type())) return {};
  plan.module_name = optional_attribute(type, standard().module);
  plan.qualified_name = optional_attribute(type, standard().qualname);
  for (const nb::handle name : {plan.module_name.ptr(), plan.qualified_name.ptr()}) {
    if (!name.is_valid() || !PyUnicode_CheckExact(name.ptr()) || !utf8(name)) return {};
  }
  const std::string_view path = utf8(plan.qualified_name).value_or("");
  return find_imported(plan.module_name, path).is(type) ? std::move(plan) : ClassPlan{};
}

bool take_apart(nb::handle instance, const ClassPlan& plan, InstanceParts& parts) {
  if (plan.pickling == Pickling::call) return take_call(instance, parts.arguments);
  if (plan.pickling == Pickling::named_tuple) take_items(instance, parts.arguments);
  if (!take_attributes(instance, parts.attributes)) return false;
  if (plan.member_names.is_valid() && !take_slots(instance, plan.member_names, parts.slots)) {
    return false;
  }
  if (plan.pickling != Pickling::fields) return true;
  for (Attribute& slot : parts.slots) parts.fields.push_back(std::move(slot.value));
  parts.attributes.clear();
  parts.slots.clear();
  return parts.fields.size() == nb::len(plan.member_names);
}

nb::object find_class(std::string_view module_name, std::string_view qualified_name) {
  const nb::object module = intern_name(module_name);
  const nb::object name = intern_name(qualified_name);
  standard().audit(standard().find_class_event, module, name);
  nb::object found = find_imported(module, qualified_name);
  return found.is_valid() ? found : standard().rules.attr("find_class")(module, name);
}

nb::object new_instance(nb::handle type, nb::handle arguments) {
  const newfunc make = PyType_Check(type.ptr()) == 0 ? nullptr : slot_of<newfunc>(type, Py_tp_new);
  if (make == nullptr) return standard().rules.attr("new_instance")(type, arguments);
  return checked(make(as_type(type), arguments.ptr(), nullptr));
}

void set_attributes(nb::handle instance, const Attributes& attributes, const Attributes& slots) {
  if (attributes.empty() && slots.empty()) return;
  if (!has_setstate_of_class(instance, nb::handle())) {
    nb::object state = attributes.empty() ? nb::none() : dict_of(attributes);
    if (!slots.empty()) state = nb::make_tuple(state, dict_of(slots));
    standard().rules.attr("set_state")(instance, state);
    return;
  }
  if (!attributes.empty()) {
    const nb::object dict = instance.attr(standard().dict);
    for (const auto& [name, value] : attributes) {
      if (PyObject_SetItem(dict.ptr(), name.ptr(), value.ptr()) != 0) throw nb::python_error();
    }
  }
  for (const auto& [name, value] : slots) nb::setattr(instance, name, value);
}

void set_fields(nb::handle instance, const Values& fields) {
  const bool is_dataclass = has_setstate_of_class(instance, standard().dataclass_setstate);
  const nb::object names =
      is_dataclass ? field_names(TypeAttributes(instance.type())) : nb::object();
  if (!names.is_valid() || nb::len(names) != fields.size()) {
    nb::list state;
    for (const nb::object& value : fields) state.append(value);
    standard().rules.attr("set_state")(instance, state);
    return;
  }
  for (std::size_t index = 0; index < fields.size(); ++index) {
    const nb::object name = names[index];
    if (PyObject_GenericSetAttr(instance.ptr(), name.ptr(), fields[index].ptr()) != 0) {
      throw nb::python_error();
    }
  }
}

}  // namespace tensorlease::python

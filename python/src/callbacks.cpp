// SPDX-License-Identifier: Apache-2.0
// The registration and the lazy loading of callbacks.
#include "callbacks.hpp"

namespace tensorlease::python {

void Callback::register_all(const Callback* loader, const nb::dict& objects) {
  nb::set names;
  for (const Callback* entry = first; entry != nullptr; entry = entry->next_) {
    if (entry->loader_ == loader) names.add(entry->name_);
  }
  if (const nb::set wrong(names ^ nb::set(objects)); !wrong.empty()) {
    throw nb::import_error(nb::str("missing or unknown callbacks: {}").format(wrong).c_str());
  }
  for (Callback* entry = first; entry != nullptr; entry = entry->next_) {
    if (entry->loader_ == loader)
      entry->object_ = nb::object(objects[entry->name_]).release().ptr();
  }
}

// Two threads may both run the loader. Both then register the same objects.
void Callback::load() {
  if (loader_ == nullptr) throw nb::import_error("the package has not registered its callbacks");
  register_all(loader_, nb::cast<nb::dict>((*loader_)()));
}

}  // namespace tensorlease::python

// Defines crossdock.Peer and crossdock.Notification.

#include "bindings/python/convert.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"

namespace crossdock::python {

void define_peers(py::module_& module) {
  BoxedClass<PyPeer>(module, "crossdock.Peer", "Another endpoint. A process that restarts is a new peer.")
      .def_property_readonly("name", [](const PyPeer& peer) { return text_of(peer.name()); })
      .def_property_readonly("address", [](const PyPeer& peer) { return text_of(peer.address()); })
      .def(
          "explain", [](const PyPeer& peer) { return text_of(interruptibly([&] { return peer.explain(); })); },
          "Says for each transport what it was chosen for, or why it was not chosen.")
      .def(
          "__eq__", [](const PyPeer& peer, const PyPeer& other) { return peer.state() == other.state(); },
          py::is_operator())
      .def("__hash__", [](const PyPeer& peer) { return std::hash<std::shared_ptr<PeerState>>()(peer.state()); })
      .def("__repr__", [](const PyPeer& peer) {
        return py::str("<crossdock.Peer {!r} at {}>").format(text_of(peer.name()), text_of(peer.address()));
      });
  BoxedClass<PyNotification>(module, "crossdock.Notification", "A short message from a peer.")
      .def_property_readonly("peer", [](const PyNotification& notification) { return PyPeer{notification.peer}; })
      .def_property_readonly("payload",
                             [](const PyNotification& notification) { return py::bytes(notification.payload); })
      .def("__repr__", [](const PyNotification& notification) {
        return py::str("<crossdock.Notification from {!r}: {!r:.80}>")
            .format(text_of(notification.peer.name()), py::bytes(notification.payload));
      });
}

}  // namespace crossdock::python

// Defines crossdock.Transfer and the ways to wait for transfers.

#include <sys/eventfd.h>
#include <unistd.h>

#include <mutex>
#include <system_error>
#include <unordered_map>

#include "bindings/python/convert.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "bindings/python/tensors.h"
#include "engine/os/text.h"

namespace crossdock::python {
namespace {

using namespace py::literals;

/// Tells an event loop which transfers have ended. The descriptor is readable while `take` has tokens to return.
class Completions {
 public:
  int fileno() const { return ended_->descriptor; }

  void watch(const PyTransfer& transfer, std::uint64_t token) {
    transfer.value.watch(watchers_[token] = std::make_shared<EventfdWatcher>(ended_, token));
  }

  py::list take() {
    eventfd_t count = 0;
    eventfd_read(ended_->descriptor, &count);
    std::vector<std::uint64_t> tokens;
    {
      const std::scoped_lock lock(ended_->mutex);
      tokens.swap(ended_->tokens);
    }
    py::list taken;
    for (const std::uint64_t token : tokens) {
      watchers_.erase(token);
      taken.append(token);
    }
    run_deferred();
    return taken;
  }

 private:
  /// The watchers share this state, and may use it from several of the engine's threads at once.
  struct Ended {
    Ended() : descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
      if (descriptor < 0) throw std::system_error(errno, std::generic_category(), "cannot make an eventfd");
    }
    ~Ended() { close(descriptor); }

    int descriptor;
    std::mutex mutex;
    std::vector<std::uint64_t> tokens;
  };

  struct EventfdWatcher final : Watcher {
    EventfdWatcher(std::shared_ptr<Ended> all, std::uint64_t mine) : list(std::move(all)), token(mine) {}

    void ended() noexcept override {
      const std::scoped_lock lock(list->mutex);
      list->tokens.push_back(token);
      eventfd_write(list->descriptor, 1);
    }

    std::shared_ptr<Ended> list;
    std::uint64_t token;
  };

  std::shared_ptr<Ended> ended_ = std::make_shared<Ended>();
  std::unordered_map<std::uint64_t, std::shared_ptr<EventfdWatcher>> watchers_;
};

bool cancel(const Transfer& transfer) {
  const bool cancelled = !transfer.done() && without_gil([&] { return transfer.cancel(); });
  run_deferred();
  return cancelled;
}

void wait_or_cancel(const Transfer& transfer, Duration timeout) {
  try {
    if (wait_without_gil(timeout, [&](Duration interval) { return transfer.wait_for(interval); })) return;
    without_gil([&] { return transfer.expire(timeout); });
  } catch (const py::error_already_set&) {
    cancel(transfer);
    throw;
  }
}

py::object text_or_none(const std::string& text) { return text.empty() ? py::none() : py::object(py::str(text)); }

py::tuple wait_for_many(const py::iterable& transfers, const py::handle& timeout, bool first) {
  const py::list handles(transfers);
  const std::vector<Transfer> all = transfers_of(handles);
  wait_without_gil(timeout_of(timeout), [&](Duration interval) { return wait_for(all, interval, first); });
  py::list ended;
  py::list pending;
  for (std::size_t index = 0; index < all.size(); ++index) (all[index].done() ? ended : pending).append(handles[index]);
  run_deferred();
  return py::make_tuple(ended, pending);
}

constexpr Parameters<1> kWait{
    "wait",
    {"timeout"},
    0,
    1,
    "wait($self, timeout=None)\n--\n\n"
    "Returns None, or an atomic's old word, or raises the transfer's error. A timeout or Ctrl-C cancels the transfer."};

py::object wait(py::handle self, const Arguments<1>& arguments) {
  return wait_for_result(value_in<PyTransfer>(self).value, arguments[0]);
}

py::object aio(const char* function) { return py::module_::import("crossdock._runtime.aio").attr(function); }

std::string describe(const PyTransfer& self) {
  const Transfer& transfer = self.value;
  const char* outcome = transfer.done() && transfer.error() ? "failed" : "succeeded";
  return fmt::format("<crossdock.Transfer of {} bytes: {}>", group_digits(transfer.nbytes()),
                     transfer.done() ? outcome : "running");
}

}  // namespace

std::vector<Transfer> transfers_of(const py::handle& transfers) {
  if (const auto* only = unbox<PyTransfer>(transfers)) return {only->value};
  std::vector<Transfer> all;
  for (const py::handle item : py::iter(transfers)) {
    const auto* transfer = unbox<PyTransfer>(item);
    if (!transfer) throw py::type_error(fmt::format("expected a Transfer, not {}", type_name(item)));
    all.push_back(transfer->value);
  }
  return all;
}

py::object wait_for_result(const Transfer& transfer, const py::handle& timeout) {
  const Duration limit = timeout_of(timeout);
  if (!transfer.done()) wait_or_cancel(transfer, limit);
  run_deferred();
  if (const Error* error = transfer.error()) throw Error(*error);
  const std::optional<std::uint64_t> value = transfer.value();
  return value ? py::object(py::int_(*value)) : py::none();
}

void define_transfers(py::module_& module) {
  BoxedClass<PyTransfer> type(module, "crossdock.Transfer",
                              "The handle of a transfer. Dropping the handle doesn't cancel the transfer.");
  define_fast_method<kWait, wait>(type.handle());
  type.def_property_readonly("error",
                             [](const PyTransfer& self) {
                               const Error* error = self.value.error();
                               return error ? exception_of(*error) : py::none();
                             })
      .def_property_readonly("transport", [](const PyTransfer& self) { return text_or_none(self.value.transport()); })
      .def_property_readonly("path", [](const PyTransfer& self) { return text_or_none(self.value.path()); })
      .def_property_readonly("nbytes", [](const PyTransfer& self) { return self.value.nbytes(); })
      .def(
          "done",
          [](const PyTransfer& self) {
            const bool ended = self.value.done();
            run_deferred();
            return ended;
          },
          "Returns whether the transfer has succeeded, failed or been cancelled.")
      .def(
          "cancel",
          [](const PyTransfer& self, bool wait) { return wait ? cancel(self.value) : self.value.request_cancel(); },
          py::kw_only(), "wait"_a = true,
          "Cancels the transfer, and returns whether this call ended it. The local memory is then safe to reuse. With "
          "`wait=False`, the memory is safe only once done() is true.")
      .def("__await__", [](const PyTransfer& self) { return aio("result_of")(self); })
      .def(
          "send", [](const PyTransfer& self, const py::handle& /*value*/) { return aio("send")(self); }, "For asyncio.")
      .def(
          "throw",
          [](const PyTransfer& self, const py::handle& error, const py::args& /*rest*/) {
            return aio("throw")(self, error);
          },
          "For asyncio.")
      .def(
          "close", [](const PyTransfer& self) { cancel(self.value); }, "For asyncio.")
      .def("__repr__", describe);

  py::class_<Completions>(module, "Completions", py::is_final())
      .def(py::init())
      .def("fileno", &Completions::fileno)
      .def("watch", &Completions::watch, "transfer"_a, "token"_a)
      .def("take", &Completions::take);

  py::class_<After>(module, "GpuMark", py::is_final(),
                    "Records the GPU work that `after` names now. Pass the mark as the `after` of a later transfer.")
      .def(py::init([](const py::handle& after, const py::handle& device) {
             return mark_now(after_of(after), place_of(device).device);
           }),
           "after"_a, "device"_a)
      .def("done", is_done);

  module.def(
      "wait", wait_for_many, "transfers"_a, "timeout"_a = py::none(), py::kw_only(), "first"_a = false,
      "Waits for all of the transfers to end, or with `first` for any. Returns a list of the ended transfers and "
      "a list of the pending ones. Never cancels a transfer.");
}

}  // namespace crossdock::python

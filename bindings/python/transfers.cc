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

/// Tells an event loop, through a descriptor, which transfers have ended.
class Completions {
 public:
  int fileno() const { return ended_->doorbell; }

  void watch(const PyTransfer& transfer, std::uint64_t token) {
    transfer.value.watch(watchers_[token] = std::make_shared<Bell>(ended_, token));
  }

  py::list take() {
    eventfd_t rings = 0;
    eventfd_read(ended_->doorbell, &rings);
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
    catch_up();
    return taken;
  }

 private:
  struct Ended {
    Ended() : doorbell(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
      if (doorbell < 0) throw std::system_error(errno, std::generic_category(), "cannot make an eventfd");
    }
    ~Ended() { close(doorbell); }

    int doorbell;
    std::mutex mutex;
    std::vector<std::uint64_t> tokens;
  };

  struct Bell final : Watcher {
    Bell(std::shared_ptr<Ended> all, std::uint64_t mine) : list(std::move(all)), token(mine) {}

    void ended() noexcept override {
      const std::scoped_lock lock(list->mutex);
      list->tokens.push_back(token);
      eventfd_write(list->doorbell, 1);
    }

    std::shared_ptr<Ended> list;
    std::uint64_t token;
  };

  std::shared_ptr<Ended> ended_ = std::make_shared<Ended>();
  std::unordered_map<std::uint64_t, std::shared_ptr<Bell>> watchers_;
};

bool cancel(const Transfer& transfer) {
  const bool cancelled = !transfer.done() && without_gil([&] { return transfer.cancel(); });
  catch_up();
  return cancelled;
}

py::object text_or_none(const std::string& text) { return text.empty() ? py::none() : py::object(py::str(text)); }

py::tuple wait_for_many(const py::iterable& transfers, const py::handle& timeout, bool first) {
  const py::list handles(transfers);
  const std::vector<Transfer> all = transfers_of(handles);
  wait_in_turns(patience_of(timeout), [&](Duration turn) { return wait_for(all, turn, first); });
  py::list ended;
  py::list pending;
  for (std::size_t index = 0; index < all.size(); ++index) (all[index].done() ? ended : pending).append(handles[index]);
  catch_up();
  return py::make_tuple(ended, pending);
}

constexpr Parameters<1> kWait{
    "wait",
    {"timeout"},
    0,
    1,
    "wait($self, timeout=None)\n--\n\n"
    "Returns None, or an atomic's old word, or raises the error. A timeout or Ctrl-C cancels it first."};

py::object wait(py::handle self, const Arguments<1>& arguments) {
  return wait_for_result(unbox<PyTransfer>(self)->value, arguments[0]);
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
  const Duration patience = patience_of(timeout);
  try {
    if (!transfer.done() && !wait_in_turns(patience, [&](Duration turn) { return transfer.wait_for(turn); })) {
      without_gil([&] { return transfer.expire(patience); });
    }
  } catch (const py::error_already_set&) {
    cancel(transfer);
    throw;
  }
  catch_up();
  if (const Error* error = transfer.error()) throw Error(*error);
  const std::optional<std::uint64_t> value = transfer.value();
  return value ? py::object(py::int_(*value)) : py::none();
}

void define_transfers(py::module_& module) {
  BoxedClass<PyTransfer> type(module, "crossdock.Transfer", "A handle. Dropping it doesn't cancel the transfer.");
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
            catch_up();
            return ended;
          },
          "Whether it has ended, however it ended.")

      .def(
          "cancel",
          [](const PyTransfer& self, bool wait) { return wait ? cancel(self.value) : self.value.request_cancel(); },
          py::kw_only(), "wait"_a = true,
          "Returns True if this call is what ends it. Its local memory is then safe to reuse; without `wait`, only "
          "once "
          "it is done().")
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
                    "The GPU work that `after` names now, for use as a later `after`.")
      .def(py::init([](const py::handle& after, const py::handle& device) {
             return mark_now(after_of(after), place_of(device).device);
           }),
           "after"_a, "device"_a)
      .def("done", is_done);

  module.def("wait", wait_for_many, "transfers"_a, "timeout"_a = py::none(), py::kw_only(), "first"_a = false,
             "Waits for all to end, or with `first` for any. Returns those ended and those pending. Never cancels.");
}

}  // namespace crossdock::python

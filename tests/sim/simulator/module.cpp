// The extension module. It is one translation unit, because parsing PyTorch's headers is most of
// the build's time.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.cpp"
#include "device.cpp"
#include "generator.cpp"
#include "operators.cpp"
#include "queue.cpp"

PYBIND11_MODULE(_sim_native, m) {
  using namespace sim;
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  m.def("read_mask", read_mask);
  m.def("visible_devices", visible_devices);
  m.def("initialize", initialize);
  m.def("is_initialized", is_initialized);
  m.def("is_in_bad_fork", is_in_bad_fork);
  m.def("physical_index", [](int index) { return physical_index(index); });
  m.def("default_generator", [](int index) { return default_generator(index); });
  m.def("seed_all", seed_all);
  m.def("finish_all", [](std::chrono::milliseconds limit) { finish(all_tasks(), limit); });
  m.def("simccl", [](BackendPtr gloo, c10::intrusive_ptr<Store> store) -> BackendPtr {
    return c10::make_intrusive<SimCCL>(gloo, store);
  });
}

// Random numbers. As on CUDA, a generator's state is 16 bytes: a seed, and an offset that each
// operator advances. DTensor relies on that layout.
#include <ATen/CPUGeneratorImpl.h>

#include <map>
#include <mutex>

#include "sim.h"

namespace sim {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex index) : GeneratorImpl({kSim, index}, kKeys) {}

  uint64_t current_seed() const override { return state_.seed; }
  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_.seed;
  }
  uint64_t get_offset() const override { return state_.offset; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({int64_t(sizeof state_)}, at::kByte);
    memcpy(bytes.data_ptr(), &state_, sizeof state_);
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state_, "RNG state is wrong size");
    memcpy(&state_, bytes.data(), sizeof state_);
  }

 private:
  Generator* clone_impl() const override {
    auto* copy = new Generator(device_.index());
    copy->state_ = state_;
    return copy;
  }

  struct {
    uint64_t seed, offset;
  } state_{c10::default_rng_seed_val, 0};
};

// Made on first use, so that seeding touches no device.
static auto& defaults = *new std::map<c10::DeviceIndex, at::Generator>;
static std::optional<uint64_t> seed_of_all;
static std::mutex defaults_mutex;

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<Generator>(index);
}

const at::Generator& default_generator(c10::DeviceIndex index) {
  if (index < 0) index = current_device();
  std::lock_guard lock(defaults_mutex);
  auto& generator = defaults[index];
  if (!generator.defined()) {
    generator = new_generator(index);
    generator.set_current_seed(seed_of_all ? *seed_of_all : generator.seed());
  }
  return generator;
}

void seed_all(uint64_t seed) {
  std::lock_guard lock(defaults_mutex);
  seed_of_all = seed;
  for (auto& [index, generator] : defaults) generator.set_current_seed(seed);
}

// SplitMix64's step: neighbouring inputs give unrelated outputs.
static uint64_t scramble(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

at::Generator draw_from(at::Generator generator) {
  std::lock_guard lock(generator.mutex());
  uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);  // CUDA's offsets are multiples of 4.
  return at::detail::createCPUGenerator(scramble(scramble(generator.current_seed()) + offset));
}

}  // namespace sim

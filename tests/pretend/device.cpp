// What torch's C++ asks of a CUDA device, answered with host memory.
// A block on the device wraps a host storage, so a tensor can be seen from either side with no copy.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/TensorBase.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>
#include <mutex>
#include <unordered_set>

struct _object;
_object* THPVariable_Wrap(const at::TensorBase&);  // its header alone takes half a minute to compile

namespace {

const c10::Device kCard(c10::kCUDA, 0);
constexpr size_t kMostPoisoned = 64 << 20;  // larger blocks stay untouched, and so take no real memory

struct Ledger {
  std::mutex lock;
  std::unordered_multiset<const void*> addresses;
  int64_t bytes = 0;
  int64_t peak = 0;
};
Ledger& ledger = *new Ledger;  // tensors outlive static destructors

struct Block {
  c10::Storage host;
  void* address;
  int64_t bytes;

  explicit Block(c10::Storage storage) : host(storage), address(storage.mutable_data()), bytes(storage.nbytes()) {
    std::lock_guard guard(ledger.lock);
    ledger.addresses.insert(address);
    ledger.bytes += bytes;
    ledger.peak = std::max(ledger.peak, ledger.bytes);
  }

  ~Block() {
    std::lock_guard guard(ledger.lock);
    ledger.addresses.erase(ledger.addresses.find(address));
    ledger.bytes -= bytes;
  }
};

void free_block(void* block) { delete static_cast<Block*>(block); }

c10::DataPtr as_block(c10::Storage host) {
  auto* block = new Block(std::move(host));
  return c10::DataPtr(block->address, block, free_block, kCard);
}

void poison(const c10::Storage& storage) {
  if (storage.nbytes() && storage.nbytes() <= kMostPoisoned) {
    std::memset(storage.mutable_data(), 0xff, storage.nbytes());  // NaN in every float type
  }
}

struct BlockAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::Storage host(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), true);
    poison(host);
    return as_block(std::move(host));
  }
  void copy_data(void* target, const void* source, size_t bytes) const override { std::memcpy(target, source, bytes); }
};

// Work is done by the time that it is launched, so there is one stream and nothing to wait for.
struct OneStream final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  static c10::Stream only() { return c10::Stream(c10::Stream::DEFAULT, kCard); }
  c10::Device getDevice() const override { return kCard; }
  c10::Device exchangeDevice(c10::Device) const override { return kCard; }
  c10::Stream getStream(c10::Device) const noexcept override { return only(); }
  c10::Stream getDefaultStream(c10::Device) const override { return only(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return only(); }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(const c10::DeviceIndex) const override {}
};

struct CardGenerator final : at::CPUGeneratorImpl {
  CardGenerator() { device_ = kCard; }
};

struct OneCard final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<CardGenerator>(); }
};

_object* laid_out_like(const c10::TensorImpl* model, c10::Storage storage, c10::DispatchKey key) {
  auto tensor = at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model->dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model->sizes(), model->strides(), model->storage_offset());
  return THPVariable_Wrap(tensor);
}

}  // namespace

extern "C" {

void plug_in() {
  c10::SetAllocator(c10::kCUDA, new BlockAllocator, 255);
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new OneStream);
  // torch keeps the hooks that it made on import, and has no way to set others.
  static_assert(sizeof(OneCard) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) OneCard;
}

_object* on_host(const c10::TensorImpl* tensor) {
  auto* block = tensor->storage().data_ptr().cast_context<Block>(free_block);
  c10::Storage host = block ? block->host : c10::Storage::create_legacy(c10::kCPU);
  return laid_out_like(tensor, std::move(host), c10::DispatchKey::CPU);
}

_object* on_device(const c10::TensorImpl* tensor) {
  const c10::Storage& host = tensor->storage();
  c10::Storage storage(c10::Storage::use_byte_size_t(), host.nbytes(), as_block(host), c10::GetAllocator(c10::kCUDA), true);
  return laid_out_like(tensor, std::move(storage), c10::DispatchKey::CUDA);
}

void fill_with_nan(const c10::TensorImpl* tensor) { poison(tensor->storage()); }

bool is_allocated(const void* address) {
  std::lock_guard guard(ledger.lock);
  return ledger.addresses.count(address);
}

int64_t allocated_bytes() { return ledger.bytes; }
int64_t peak_bytes() { return ledger.peak; }
void reset_peak() { ledger.peak = ledger.bytes; }
}

#include "backend/mlx/device_weights.h"

#include <algorithm>
#include <cstring>
#include <optional>

namespace bitsmith {

namespace {

// kU32 for affine codes.
struct StoredForm {
  DType type = DType::kF32, scale_type = DType::kF32;
  int bits = 32, group = 0;

  bool operator==(const StoredForm&) const = default;
};

std::optional<StoredForm> stored_form_of(const MatrixView& matrix) {
  if (const auto* dense = std::get_if<Dense>(&matrix.data))
    return StoredForm{.type = dense->type, .bits = 8 * dtype_bytes(dense->type)};
  if (const auto* affine = std::get_if<Affine>(&matrix.data)) {
    return StoredForm{DType::kU32, affine->scales.type, affine->spec.bits, affine->spec.group};
  }
  const auto* fp8 = std::get_if<Fp8Block>(&matrix.data);
  if (fp8 == nullptr || matrix.cols % fp8->block_cols != 0) return {};
  return StoredForm{DType::kFp8, DType::kF32, 8, fp8->block_cols};
}

// None if they have to be decoded.
std::optional<StoredForm> common_form(std::span<const MatrixView> stack) {
  const std::optional<StoredForm> form = stored_form_of(stack.front());
  return std::ranges::all_of(stack, [&](const MatrixView& each) { return stored_form_of(each) == form; })
             ? form
             : std::nullopt;
}

plugin::Type plugin_type(DType type) {
  switch (type) {
    case DType::kF16: return plugin::Type::kF16;
    case DType::kBf16: return plugin::Type::kBf16;
    case DType::kFp8: return plugin::Type::kU8;
    case DType::kU32: return plugin::Type::kU32;
    default: return plugin::Type::kF32;
  }
}

// An array of [matrices, rows, width], which `fill` gets a band of rows at a time, with the place for it.
DeviceArray fill_stack(std::span<const MatrixView> stack, DType type, int64_t width, const MlxDevice& device,
                       FunctionRef<void(const MatrixView&, uint8_t*)> fill) {
  constexpr int64_t kBandRows = 256;
  const int64_t rows = stack.front().rows, bands = ceil_div(rows, kBandRows);
  const MlxDevice::Blank blank = device.allocate(plugin_type(type), {std::ssize(stack), rows, width});
  device.pool().parallel_for(std::ssize(stack) * bands, [&](int64_t task, int) {
    const int64_t index = task / bands, first = task % bands * kBandRows;
    fill(stack[index].slice_rows(first, std::min(kBandRows, rows - first)),
         blank.bytes + (index * rows + first) * width * dtype_bytes(type));
  });
  return blank.array;
}

// Each row gets the scales of its blocks.
void copy_fp8_scales(const MatrixView& band, uint8_t* to) {
  const auto& fp8 = std::get<Fp8Block>(band.data);
  const Rows scales(reinterpret_cast<float*>(to), band.rows, band.cols / fp8.block_cols);
  for (int64_t row = 0; row < band.rows; ++row) {
    const int64_t first = (fp8.first_row + row) / fp8.block_rows * scales.cols;
    decode_floats(fp8.scales.type, &fp8.scales.values[first * dtype_bytes(fp8.scales.type)], scales.row(row));
  }
}

DeviceWeights upload_weights(std::span<const MatrixView> stack, const MlxDevice& device, Backend& cpu) {
  const int64_t cols = stack.front().cols;
  const std::optional<StoredForm> form = common_form(stack);
  if (!form) {
    return {fill_stack(stack, DType::kF32, cols, device, [&](const MatrixView& band, uint8_t* to) {
      cpu.decode(band, 0, {reinterpret_cast<float*>(to), band.rows, cols});
    })};
  }
  const auto copy = [&](DType type, int64_t width, auto bytes_of) {
    return fill_stack(stack, type, width, device,
                      [&](const MatrixView& band, uint8_t* to) { std::ranges::copy(bytes_of(band.data), to); });
  };
  if (is_float(form->type))
    return {copy(form->type, cols, [](const auto& data) { return std::get<Dense>(data).values; })};
  const int64_t groups = cols / form->group;
  if (form->type == DType::kFp8) {
    return {copy(form->type, cols, [](const auto& data) { return std::get<Fp8Block>(data).codes; }),
            fill_stack(stack, DType::kF32, groups, device, &copy_fp8_scales), nullptr, form->bits, form->group};
  }
  return {copy(form->type, cols * form->bits / 32, [](const auto& data) { return std::get<Affine>(data).codes; }),
          copy(form->scale_type, groups, [](const auto& data) { return std::get<Affine>(data).scales.values; }),
          copy(form->scale_type, groups, [](const auto& data) { return std::get<Affine>(data).biases.values; }),
          form->bits, form->group};
}

}  // namespace

int64_t device_bytes(std::span<const MatrixView> stack) {
  const StoredForm form = common_form(stack).value_or(StoredForm{});
  const int64_t weights = stack.front().rows * stack.front().cols;
  const int64_t group_bytes = int64_t{form.type == DType::kU32 ? 2 : 1} * dtype_bytes(form.scale_type);
  return weights * form.bits / 8 + (form.group > 0 ? weights / form.group * group_bytes : 0);
}

struct WeightStore::Held {
  struct Piece {
    DeviceWeights weights;
    DeviceHold room;
  };
  std::mutex mutex;
  std::map<std::pair<int64_t, int64_t>, Piece> pieces;
};

DeviceHold WeightStore::hold(std::span<const MatrixView> stack) {
  const std::scoped_lock lock(mutex_);
  std::weak_ptr<Held>& entry = holds_[{stack.data(), stack.size()}];
  if (std::shared_ptr<Held> earlier = entry.lock()) return earlier;
  const auto held = std::make_shared<Held>();
  entry = held;
  std::erase_if(holds_, [](const auto& other) { return other.second.expired(); });
  return held;
}

std::shared_ptr<WeightStore::Held> WeightStore::find(std::span<const MatrixView> stack) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = holds_.find({stack.data(), stack.size()});
  return entry != holds_.end() ? entry->second.lock() : nullptr;
}

DeviceWeights WeightStore::get(std::span<const MatrixView> stack, int64_t first, int64_t count, const MlxDevice& device,
                               Backend& cpu) {
  const std::span<const MatrixView> piece = stack.subspan(first, count);
  const std::shared_ptr<Held> held = find(stack);
  if (!held) return upload_weights(piece, device, cpu);
  const std::scoped_lock lock(held->mutex);
  if (const auto kept = held->pieces.find({first, count}); kept != held->pieces.end()) return kept->second.weights;
  DeviceWeights weights = upload_weights(piece, device, cpu);
  if (const DeviceHold room = reserve(count * device_bytes(piece), device))
    held->pieces[{first, count}] = {weights, room};
  return weights;
}

DeviceHold WeightStore::reserve(int64_t bytes, const MlxDevice& device) {
  const bool fits = (reserved_ += bytes) <= device.budget().held_bytes;
  const DeviceHold room(this, [this, bytes](const void*) { reserved_ -= bytes; });
  return fits ? room : nullptr;
}

}  // namespace bitsmith

#include "format/torch_file.h"

#include <algorithm>

#include "base/error.h"

namespace bitsmith {

namespace {

const ByteSource& checked_to_be_zip(const ByteSource& source) {
  const std::string start = source.read(0, std::min<int64_t>(source.size, 64));
  refuse_lfs_pointer(start, source.name);
  if (start.starts_with("\x80")) {
    fail(ErrorKind::kInput,
         "{} is a bare pickle, as torch wrote before 1.6, which is not read; save the model with save_pretrained",
         source.name);
  }
  return source;
}

std::vector<PickledTensor> tensors_in(ZipArchive& archive, const std::string& name) {
  if (archive.contains("byteorder") && archive.read("byteorder", 64) != "little") {
    fail(ErrorKind::kInput, "{} was saved on a big-endian machine, which is not read; save it as safetensors", name);
  }
  return parse_torch_pickle(archive.read("data.pkl", kMaxPickleBytes), name);
}

bool is_contiguous(const PickledTensor& tensor) {
  int64_t expected = 1;
  for (size_t axis = tensor.shape.size(); axis-- > 0; expected *= tensor.shape[axis]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != expected) return false;
  }
  return true;
}

// The bytes from the tensor's first value to its last.
Bytes extent_of(const PickledTensor& tensor, Bytes storage, const fs::path& path) {
  if (tensor.elements() == 0) return {};
  int64_t count = 1;
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) count += (tensor.shape[axis] - 1) * tensor.strides[axis];
  if ((tensor.offset + std::max(count, tensor.elements())) * tensor.value_bytes > std::ssize(storage)) {
    fail(ErrorKind::kInput, "{}: tensor {} has more values than are stored for it; fetch the file again", path.string(),
         tensor.name);
  }
  return storage.subspan(tensor.offset * tensor.value_bytes, count * tensor.value_bytes);
}

// Row after row, from `offset` on.
void write_contiguous(const PickledTensor& tensor, Bytes values, const File& file, int64_t offset) {
  const int64_t cols = tensor.shape.back(), size = tensor.value_bytes;
  std::vector<uint8_t> row(cols * size);
  for (int64_t r = 0; r < tensor.elements() / cols; ++r) {
    int64_t first = 0, rest = r;
    for (size_t axis = tensor.shape.size() - 1; axis-- > 0; rest /= tensor.shape[axis])
      first += rest % tensor.shape[axis] * tensor.strides[axis];
    for (int64_t c = 0; c < cols; ++c)
      std::copy_n(&values[(first + c * tensor.strides.back()) * size], size, &row[c * size]);
    file.write_at(offset + r * cols * size, row.data(), cols * size);
  }
  release_mapped(values);
}

// torch saves a transposed tensor as it lies. Those are laid out plainly in a nameless file, to be mapped as all are.
void straighten(std::span<const PickledTensor> pickled, std::vector<StoredTensor>& stored,
                std::vector<MappedFile>& mappings) {
  const auto is_plain = [](const PickledTensor& tensor) { return tensor.elements() == 0 || is_contiguous(tensor); };
  if (std::ranges::all_of(pickled, is_plain)) return;
  File file = create_nameless_file(fs::temp_directory_path(), "tensors");
  for (size_t i = 0; i < pickled.size(); ++i) {
    if (!is_plain(pickled[i])) write_contiguous(pickled[i], stored[i].data, file, file.size());
  }
  Bytes left = mappings.emplace_back(std::move(file)).bytes();
  for (size_t i = 0; i < pickled.size(); ++i) {
    if (is_plain(pickled[i])) continue;
    stored[i].data = left.first(pickled[i].elements() * pickled[i].value_bytes);
    left = left.subspan(stored[i].data.size());
  }
}

Safetensors read_torch_file(const fs::path& path, Bytes mapped, std::vector<MappedFile>& mappings) {
  // Through the mapping, each member's header would bring its neighbourhood into memory.
  const File file(path, File::Open::kRead);
  const auto read = [&](int64_t offset, int64_t bytes) {
    std::string text(bytes, '\0');
    file.read_at(offset, text.data(), bytes);
    return text;
  };
  ZipArchive archive(checked_to_be_zip({path.string(), std::ssize(mapped), read}));
  Safetensors result;
  const std::vector<PickledTensor> tensors = tensors_in(archive, path.string());
  for (const PickledTensor& tensor : tensors) {
    const ZipArchive::Extent storage = archive.locate("data/" + tensor.storage);
    result.tensors.push_back(
        {tensor, extent_of(tensor, mapped.subspan(storage.offset, storage.bytes), path), tensor.type_name});
  }
  straighten(tensors, result.tensors, mappings);
  return result;
}

}  // namespace

bool is_torch_weights_name(std::string_view name) {
  constexpr std::string_view kStart = "pytorch_model";
  // Others, such as pytorch_model_fsdp.bin, are second copies.
  return name.starts_with(kStart) && name.ends_with(".bin") &&
         name.find_first_not_of("-_0123456789of", kStart.size()) == name.size() - 4;
}

std::vector<PickledTensor> list_torch_tensors(const ByteSource& source) {
  ZipArchive archive(checked_to_be_zip(source));
  return tensors_in(archive, source.name);
}

Safetensors map_weight_file(const fs::path& path, std::vector<MappedFile>& mappings) {
  const Bytes bytes = mappings.emplace_back(path).bytes();
  Safetensors stored =
      path.extension() == ".bin" ? read_torch_file(path, bytes, mappings) : parse_safetensors(bytes, path.string());
  release_mapped(bytes);
  return stored;
}

}  // namespace bitsmith

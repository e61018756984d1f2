#include "format/zip_archive.h"

#include <zip.h>

#include <algorithm>
#include <exception>
#include <unordered_map>
#include <utility>

#include "base/error.h"

namespace bitsmith {

struct ZipArchive::State {
  explicit State(ByteSource bytes) : source(std::move(bytes)) { zip_error_init(&error); }
  ~State() {
    if (zip != nullptr) zip_discard(zip);
    zip_error_fini(&error);
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  // libzip asks for a few bytes at a time.
  int64_t read(char* out, int64_t wanted) {
    last_read = position;
    int64_t done = 0;
    while (done < wanted && position < source.size) {
      if (position < block_start || position >= block_start + std::ssize(block)) {
        block_start = position - position % source.block_bytes;
        block = source.read(block_start, std::min(source.block_bytes, source.size - block_start));
      }
      const auto count = static_cast<int64_t>(block.copy(out + done, wanted - done, position - block_start));
      done += count;
      position += count;
      if (count == 0) break;
    }
    return done;
  }

  int64_t answer(zip_source_cmd_t command, void* data, uint64_t bytes) {
    switch (command) {
      case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_READ: return read(static_cast<char*>(data), static_cast<int64_t>(bytes));
      case ZIP_SOURCE_TELL: return position;
      case ZIP_SOURCE_SEEK: {
        const int64_t target = zip_source_seek_compute_offset(position, source.size, data, bytes, &error);
        position = std::max<int64_t>(target, 0);
        return std::min<int64_t>(target, 0);
      }
      case ZIP_SOURCE_STAT:
        static_cast<zip_stat_t*>(data)->size = source.size;
        static_cast<zip_stat_t*>(data)->valid |= ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      case ZIP_SOURCE_ERROR: return zip_error_to_data(&error, data, bytes);
      default: return 0;
    }
  }

  static zip_int64_t callback(void* self, void* data, zip_uint64_t bytes, zip_source_cmd_t command) {
    State& state = *static_cast<State*>(self);
    try {
      return state.answer(command, data, bytes);
    } catch (...) {
      // It must not pass through C.
      state.failure = std::current_exception();
      return -1;
    }
  }

  void require(bool holds) const {
    if (failure) std::rethrow_exception(failure);
    if (!holds)
      fail(ErrorKind::kInput, "{} is cut short or damaged: it is not a whole zip file; fetch it again", source.name);
  }

  ByteSource source;
  std::string block;
  int64_t block_start = 0, position = 0, last_read = 0;
  std::exception_ptr failure;
  zip_error_t error{};
  zip_t* zip = nullptr;
  std::unordered_map<std::string, zip_stat_t> members;
};

ZipArchive::ZipArchive(ByteSource source) : state_(std::make_unique<State>(std::move(source))) {
  State& state = *state_;
  zip_source_t* bytes = zip_source_function_create(&State::callback, &state, &state.error);
  state.zip = zip_open_from_source(bytes, ZIP_RDONLY, &state.error);
  if (state.zip == nullptr) zip_source_free(bytes);
  state.require(state.zip != nullptr);
  for (int64_t index = 0; index < zip_get_num_entries(state.zip, 0); ++index) {
    zip_stat_t member;
    state.require(zip_stat_index(state.zip, index, 0, &member) == 0);
    const std::string path = member.name;
    state.members[path.substr(path.find('/') + 1)] = member;
  }
}

ZipArchive::~ZipArchive() = default;

bool ZipArchive::contains(const std::string& member) const { return state_->members.contains(member); }

ZipArchive::Extent ZipArchive::locate(const std::string& member) {
  State& state = *state_;
  if (!contains(member))
    fail(ErrorKind::kInput, "{} lacks its part {:.100}; fetch it again", state.source.name, member);
  const zip_stat_t& found = state.members.at(member);
  if (found.comp_method != ZIP_CM_STORE || found.encryption_method != ZIP_EM_NONE) {
    fail(ErrorKind::kInput, "{} was compressed or encrypted after torch saved it; save the model with save_pretrained",
         state.source.name);
  }
  if (found.size == 0) return {};
  // libzip does not tell where a member starts, but reads its first byte from there.
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(zip_fopen_index(state.zip, found.index, 0), &zip_fclose);
  char first = 0;
  state.require(file != nullptr && zip_fread(file.get(), &first, 1) == 1);
  const int64_t offset = state.last_read;
  state.require(std::cmp_less_equal(found.size, state.source.size - offset));
  return {offset, static_cast<int64_t>(found.size)};
}

std::string ZipArchive::read(const std::string& member, int64_t max_bytes) {
  const Extent extent = locate(member);
  if (extent.bytes > max_bytes) {
    fail(ErrorKind::kInput, "{}: its part {} is past the limit of {} bytes", state_->source.name, member, max_bytes);
  }
  return state_->source.read(extent.offset, extent.bytes);
}

}  // namespace bitsmith

#include "corpus/text_file.h"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace bitsmith {

namespace {

using namespace std::string_view_literals;

constexpr unsigned kTextBlockBytes = 1 << 16;

struct Signature {
  std::string_view bytes, format, remedy;
  size_t offset = 0;
};

constexpr std::string_view kExportRemedy = "it is read only as a whole file, not gzipped or from a pipe";
constexpr std::string_view kUnpackRemedy = "unpack it first, since only gzip is read";
constexpr std::string_view kEncodingRemedy = "save it as UTF-8";
constexpr Signature kSignatures[] = {
    {"PAR1", "a Parquet file", kExportRemedy},
    {"ARROW1", "an Arrow file", kExportRemedy},
    {"\xFF\xFF\xFF\xFF", "an Arrow stream", kExportRemedy},
    {"\x28\xB5\x2F\xFD", "compressed with zstd", kUnpackRemedy},
    {"\xFD\x37zXZ", "compressed with xz", kUnpackRemedy},
    {"BZh", "compressed with bzip2", kUnpackRemedy},
    {"\x04\x22\x4D\x18", "compressed with lz4", kUnpackRemedy},
    {"\x1F\x8B", "compressed with gzip twice", "unpack it once"},
    {"7z\xBC\xAF", "a 7z archive", kUnpackRemedy},
    {"PK\x03\x04", "a zip archive or an office document", "unpack it, or save it as text or CSV"},
    {"ustar", "a tar archive", "unpack it and name the files in it", 257},
    {"%PDF-", "a PDF document", "save its text as UTF-8"},
    {"\xFF\xFE\0\0"sv, "UTF-32 text", kEncodingRemedy},
    {"\0\0\xFE\xFF"sv, "UTF-32 text", kEncodingRemedy},
    {"\xFF\xFE", "UTF-16 text", kEncodingRemedy},
    {"\xFE\xFF", "UTF-16 text", kEncodingRemedy},
};

size_t text_prefix(std::string_view bytes) { return std::min(valid_utf8_prefix(bytes), bytes.find('\0')); }

void refuse_other_formats(std::string_view start, const std::string& name) {
  refuse_lfs_pointer(start, name);
  // Prose may start with "PAR1" too.
  const bool has_control = std::ranges::any_of(
      start.substr(0, 8), [](unsigned char byte) { return byte < '\t' || (byte > '\r' && byte < ' '); });
  if (!has_control && text_prefix(start) == start.size()) return;
  for (const Signature& signature : kSignatures) {
    if (start.substr(std::min(signature.offset, start.size())).starts_with(signature.bytes)) {
      fail(ErrorKind::kInput, "{} is {}; {}", name, signature.format, signature.remedy);
    }
  }
}

}  // namespace

TextFile::TextFile(const fs::path& path) : name_(path.string()), stream_(nullptr, gzclose) {
  const File file(path, File::Open::kRead);
  if (is_arrow_file(file)) arrow_.emplace(file);
  stream_.reset(gzdopen(dup(arrow_ ? arrow_->descriptor() : file.descriptor()), "rb"));
  if (!stream_) fail(ErrorKind::kIo, "cannot read {}: too many files are open; close some", name_);
}

std::string TextFile::where() const { return fmt::format("{}, {} {}", name_, arrow_ ? "row" : "line", line_); }

std::string_view TextFile::peek(size_t bytes) {
  while (text_.size() - next_ < bytes && !ended_) read_block();
  return std::string_view(text_).substr(next_);
}

void TextFile::skip(size_t bytes) {
  line_ += std::ranges::count(std::string_view(text_).substr(next_, bytes), '\n');
  next_ += bytes;
}

void TextFile::read_block() {
  check_interrupt();
  text_.erase(0, std::exchange(next_, 0));
  std::string block = held_back_;
  block.resize(held_back_.size() + kTextBlockBytes);
  const int count = gzread(stream_.get(), block.data() + held_back_.size(), kTextBlockBytes);
  int status = Z_OK;
  const std::string_view cause = gzerror(stream_.get(), &status);
  if (status == Z_ERRNO) fail(ErrorKind::kIo, "cannot read {}{}", name_, cause.substr(cause.find(':')));
  if (status != Z_OK) fail(ErrorKind::kInput, "{}: its gzip data is damaged or cut short; fetch it again", name_);
  ended_ = std::cmp_less(count, kTextBlockBytes);
  if (ended_ && arrow_) arrow_->finish();

  std::string_view text(block.data(), held_back_.size() + count);
  const size_t unfinished = ended_ ? 0 : text.ends_with('\r') ? 1 : incomplete_utf8_suffix(text);
  held_back_ = text.substr(text.size() - unfinished);
  text.remove_suffix(unfinished);
  if (!std::exchange(started_, true)) {
    text = without_bom(text);
    refuse_other_formats(text, name_);
  }
  if (const size_t valid = text_prefix(text); valid < text.size()) {
    line_ += std::ranges::count(text_, '\n') + std::ranges::count(text.substr(0, valid), '\n');
    fail(ErrorKind::kInput, "{}: this is not UTF-8 text{}; save the file as UTF-8", where(),
         text[valid] == '\0' ? " (it has a zero byte, as UTF-16 and binary files do)" : "");
  }
  text_ += replaced(text, "\r\n", "\n");
}

}  // namespace bitsmith

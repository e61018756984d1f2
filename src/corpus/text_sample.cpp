#include "corpus/text_sample.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>

#include "base/utf8.h"
#include "corpus/documents.h"

namespace bitsmith {

namespace {

constexpr size_t kLeastSampleBytes = 2'000'000;
// What holding an excerpt costs besides its text.
constexpr size_t kExcerptOverhead = 96;

// Half is left after thinning, which is enough for tokens of up to 12 bytes.
size_t sample_bytes(int64_t tokens) { return std::max<size_t>(kLeastSampleBytes, 24 * tokens); }

// SplitMix64's finalizer: the same on every platform, unlike the standard distributions.
uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31);
}

// A place at or shortly before `limit` that splits no character and, if it can, no word or marker.
size_t cut_near(std::string_view text, size_t limit) {
  if (limit >= text.size()) return text.size();
  const size_t earliest = limit - std::min<size_t>(limit / 2, 64);
  const size_t gap = text.substr(earliest, limit - earliest).find_last_of(" \n<");
  if (gap != std::string_view::npos) return earliest + gap;
  while (limit > 0 && is_utf8_continuation(text[limit])) --limit;
  return limit;
}

size_t string_bytes(const Json& value) {
  if (value.is_string()) return value.get_ref<const std::string&>().size();
  size_t bytes = 0;
  for (auto item = value.begin(); value.is_structured() && item != value.end(); ++item) bytes += string_bytes(*item);
  return bytes;
}

// Cuts documents into numbered excerpts and keeps one of every 2^level in a row. The level rises whenever memory is
// full. A hash picks the survivor of each pair, since a fixed stride would keep one of two alternating languages.
class StratifiedSample : public DocumentSink {
 public:
  StratifiedSample(TextReader& reader, size_t excerpt_bytes, size_t max_bytes)
      : reader_(reader), excerpt_bytes_(excerpt_bytes), max_bytes_(max_bytes) {}

  bool add_text(std::string_view part, End end) override {
    std::string_view text = pending_.append(part);
    while (text.size() > (end == End::kNotYet ? excerpt_bytes_ : 0)) {
      const size_t length = cut_near(text, excerpt_bytes_);
      offer(text.substr(0, length));
      text.remove_prefix(length);
    }
    pending_.erase(0, pending_.size() - text.size());
    if (end != End::kNotYet) ++document_;
    return true;
  }

  // The template is slow, so it runs only on a chat of which something is kept.
  bool add_chat(const Json& chat, const std::string& where) override {
    const size_t count = 1 + string_bytes(chat) / excerpt_bytes_;
    std::optional<std::string> text;
    for (size_t i = 0; i < count; ++i) {
      if (!survives(next_)) {
        ++next_;
        continue;
      }
      if (!text) text = reader_.render_chat(chat, where);
      const size_t first = cut_near(*text, text->size() * i / count);
      offer(std::string_view(*text).substr(first, cut_near(*text, text->size() * (i + 1) / count) - first));
    }
    ++document_;
    return true;
  }

  // Neighbours from one document are joined again, so a small file is tokenized as if it had never been cut.
  void take_texts(FunctionRef<void(std::string_view)> visit) {
    std::string text;
    for (size_t i = 0; i < kept_.size(); ++i) {
      text += std::exchange(kept_[i].text, {});
      const bool goes_on = i + 1 < kept_.size() && kept_[i + 1].document == kept_[i].document &&
                           kept_[i + 1].number == kept_[i].number + 1;
      if (!goes_on || text.size() >= kLeastSampleBytes) visit(std::exchange(text, {}));
    }
  }

 private:
  struct Excerpt {
    uint64_t number, document;
    std::string text;
  };

  bool survives(uint64_t number) const {
    for (int level = 1; level <= level_; ++level) {
      const uint64_t pair = (number >> level) * 64 + level;
      if (((number >> (level - 1)) & 1) != (scramble(pair) & 1)) return false;
    }
    return true;
  }

  void offer(std::string_view text) {
    const uint64_t number = next_++;
    if (!survives(number)) return;
    kept_.push_back({number, document_, std::string(text)});
    bytes_ += text.size();
    while (kept_.size() > 1 && (bytes_ > max_bytes_ || kept_.size() * kExcerptOverhead > 4 * max_bytes_)) {
      ++level_;
      std::erase_if(kept_, [&](const Excerpt& excerpt) { return !survives(excerpt.number); });
      bytes_ = 0;
      for (const Excerpt& excerpt : kept_) bytes_ += excerpt.text.size();
    }
  }

  TextReader& reader_;
  size_t excerpt_bytes_, max_bytes_, bytes_ = 0;
  std::string pending_;
  std::vector<Excerpt> kept_;
  uint64_t next_ = 0, document_ = 0;
  int level_ = 0;
};

}  // namespace

void cut_pieces(std::span<const Token> tokens, size_t length, std::optional<Token> begin,
                std::vector<Sequence>& pieces) {
  while (!tokens.empty()) {
    Sequence& piece = pieces.emplace_back();
    if (begin && tokens.front() != *begin && length > 1) piece.push_back(*begin);
    const auto taken = tokens.first(std::min(length - piece.size(), tokens.size()));
    piece.insert(piece.end(), taken.begin(), taken.end());
    tokens = tokens.subspan(taken.size());
  }
}

// Steps of about the golden ratio.
std::vector<size_t> spread_order(size_t count) {
  size_t step = count * 618 / 1000;
  while (count > 0 && std::gcd(step, count) != 1) ++step;
  std::vector<size_t> order(count);
  for (size_t i = 0; i < count; ++i) order[i] = i * step % count;
  return order;
}

std::vector<Sequence> sample_file(TextReader& reader, const fs::path& path, int64_t tokens, int64_t piece_tokens) {
  // About two pieces of prose.
  StratifiedSample sample(reader, 8 * std::max<size_t>(piece_tokens, 128), sample_bytes(tokens));
  read_documents(path, sample);
  std::vector<Sequence> pieces;
  sample.take_texts([&](std::string_view text) {
    cut_pieces(reader.tokenizer().encode(text), piece_tokens, reader.begin_token(), pieces);
  });
  std::vector<Sequence> spread;
  for (const size_t index : spread_order(pieces.size())) {
    if (tokens > 0) tokens -= std::ssize(spread.emplace_back(std::move(pieces[index])));
  }
  return spread;
}

int64_t sampling_memory_bytes(int64_t tokens) {
  // One record as JSON and through the template; and the sample, at worst with a token for each byte.
  constexpr int64_t kRecordBytes = 40'000'000;
  return kRecordBytes + static_cast<int64_t>((1 + sizeof(Token)) * sample_bytes(tokens));
}

}  // namespace bitsmith

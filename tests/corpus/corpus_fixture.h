#pragma once

#include <gmock/gmock.h>
#include <zlib.h>

#include <random>
#include <string>

#include "corpus/text_reader.h"
#include "support/errors.h"
#include "support/files.h"
#include "synth/synth_text.h"

namespace bitsmith::testing {

// A folder with a byte-level tokenizer and a template that shows every part of a chat.
class CorpusTest : public ::testing::Test {
 protected:
  static constexpr Token kBegin = 256;

  CorpusTest() {
    write_synth_tokenizer(folder_.path(), 300);
    use_template(
        "{% for t in tools or [] %}(tool {{ t.function.name }}){% endfor %}{% for m in messages %}[{{ m.role }}:"
        "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
        "{% endfor %}]{% endfor %}");
  }

  void use_template(std::string_view source) { file("chat_template.jinja", source); }

  void add_begin_token() {
    std::string json = read_file(folder_ / "tokenizer.json", 1'000'000);
    const std::string_view none = R"("post_processor":null)";
    json.replace(json.find(none), none.size(), R"("post_processor":{"type":"TemplateProcessing",
        "single":[{"SpecialToken":{"id":"<|endoftext|>","type_id":0}},{"Sequence":{"id":"A","type_id":0}}],
        "special_tokens":{"<|endoftext|>":{"id":"<|endoftext|>","ids":[256],"tokens":["<|endoftext|>"]}}})");
    file("tokenizer.json", json);
  }

  fs::path file(std::string_view name, std::string_view contents) {
    File(folder_ / name, File::Open::kCreate).write_at(0, contents.data(), std::ssize(contents));
    return folder_ / name;
  }

  std::string gzipped(std::string_view contents) {
    gzFile stream = gzopen((folder_ / "packed").c_str(), "wb1");
    gzwrite(stream, contents.data(), static_cast<unsigned>(contents.size()));
    gzclose(stream);
    return read_file(folder_ / "packed", 100'000'000);
  }

  // What the model is given, or the error. Warnings go to warnings_.
  std::string text_of(std::string_view name, std::string_view contents, int64_t max_tokens = kAllTokens) {
    TextReader reader(folder_.path());
    std::string text;
    ::testing::internal::CaptureStderr();
    try {
      text = reader.tokenizer().decode(reader.read_start(file(name, contents), max_tokens));
    } catch (const Error& error) {
      text = error.what();
    }
    warnings_ = ::testing::internal::GetCapturedStderr();
    return text;
  }

  TempFolder folder_;
  std::mt19937 random_{4};
  std::string warnings_;
};

inline std::string repeated(std::string_view text, size_t times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

}  // namespace bitsmith::testing

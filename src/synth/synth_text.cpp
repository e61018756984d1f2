#include "synth/synth_text.h"

#include <fmt/format.h>

#include <vector>

namespace bitsmith {

namespace {

constexpr std::string_view kSynthTemplate = R"({%- for message in messages %}
{{- '<|im_start|>' + message.role + '\n' + (message.content or '') + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\n' }}
{%- endif %}
)";

// Byte-level BPE spells a byte as a printable character. The result is ready for a JSON string.
std::vector<std::string> byte_token_names() {
  std::vector<std::string> names;
  int next_spare = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    names.push_back(fmt::format("\\u{:04x}", printable ? byte : next_spare++));
  }
  return names;
}

std::string synth_tokenizer_json(int vocab) {
  std::vector<std::string> names = byte_token_names();
  std::string added, merges, entries;
  const auto append = [](std::string& list, const std::string& item) { list += (list.empty() ? "" : ",") + item; };
  for (const char* marker : {"<|endoftext|>", "<|im_start|>", "<|im_end|>"}) {
    append(added, fmt::format(R"({{"id":{},"content":"{}","single_word":false,"lstrip":false,"rstrip":false,)"
                              R"("normalized":false,"special":true}})",
                              names.size(), marker));
    names.emplace_back(marker);
  }
  constexpr std::string_view kLetters = "etaoinshrdlcumwfgypbvkjxqz";
  std::vector<std::string> stems = {names[' ']};
  for (const char letter : kLetters) stems.emplace_back(1, letter);
  for (size_t stem = 0; std::ssize(names) < vocab; ++stem) {
    for (size_t i = 0; i < kLetters.size() && std::ssize(names) < vocab; ++i) {
      append(merges, fmt::format(R"(["{}","{}"])", stems[stem], kLetters[i]));
      stems.push_back(names.emplace_back(stems[stem] + kLetters[i]));
    }
  }
  for (size_t id = 0; id < names.size(); ++id) append(entries, fmt::format(R"("{}":{})", names[id], id));
  constexpr std::string_view kByteLevel =
      R"({"type":"ByteLevel","add_prefix_space":false,"trim_offsets":false,"use_regex":true})";
  return fmt::format(R"({{"version":"1.0","truncation":null,"padding":null,"added_tokens":[{0}],"normalizer":null,)"
                     R"("pre_tokenizer":{1},"post_processor":null,"decoder":{1},)"
                     R"("model":{{"type":"BPE","vocab":{{{2}}},"merges":[{3}]}}}})"
                     "\n",
                     added, kByteLevel, entries, merges);
}

}  // namespace

void write_synth_tokenizer(const fs::path& folder, int vocab) {
  write_file(folder / "tokenizer.json", synth_tokenizer_json(vocab));
  write_file(
      folder / "tokenizer_config.json",
      R"({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"})"
      "\n");
  write_file(folder / "chat_template.jinja", kSynthTemplate);
  write_file(folder / "generation_config.json",
             fmt::format("{{\"eos_token_id\": [{}, {}]}}\n", kSynthEndOfTurn, kSynthEndOfText));
}

}  // namespace bitsmith

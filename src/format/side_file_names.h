#pragma once

#include <string_view>

// The one list of the files that travel with the weights, from a folder or from the hub.
namespace bitsmith {

// Where transformers saves each chat template but the default one, as NAME.jinja.
inline constexpr std::string_view kNamedTemplateFolder = "additional_chat_templates";

// The files that hold tokens and their ids, in any tokenizer's form.
bool is_vocabulary_file(std::string_view name);
// Tokenizer, templates, generation settings and licences. `name` is a path from the top of the model.
bool is_text_side_file(std::string_view name);
// The image and video processors' settings.
bool is_vision_side_file(std::string_view name);

}  // namespace bitsmith

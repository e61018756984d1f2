#include "server/protocol.h"

namespace bitsmith {

namespace {

Json parse_body(std::string_view body) {
  try {
    return parse_json(body, "the request body");
  } catch (const Error& error) {
    // The parser quotes the text at which it stopped.
    const bool quotes = std::string_view(error.what()).find("not valid JSON") != std::string_view::npos;
    throw ApiError(400, error.what()).logged_as(quotes ? "the request body is not valid JSON" : "");
  }
}

}  // namespace

ApiCall read_api_call(const Protocol& protocol, std::string_view body, const ServedModel& model) {
  const Json json = parse_body(body);
  if (!json.is_object()) throw ApiError(400, "the request body must be a JSON object");
  Fields fields(json);
  ApiCall call = protocol.read(fields, model);
  for (const std::string& name : fields.unread()) call.ignored.push_back(fmt::format("the field '{}'", name));
  return call;
}

}  // namespace bitsmith

#pragma once

#include <stdexcept>
#include <string>

namespace bitsmith {

// A request that cannot be served, as OpenAI's error object describes it.
struct ApiError : std::runtime_error {
  ApiError(int http_status, const std::string& message, std::string field = "", std::string error_code = "")
      : std::runtime_error(message), status(http_status), param(std::move(field)), code(std::move(error_code)) {}

  ApiError logged_as(std::string_view cause) && {
    loggable = cause;
    return std::move(*this);
  }

  int status;
  std::string param, code;
  std::string loggable = {};  // in place of a message that may quote the prompt
};

// The exception that is being handled, with the status that fits it.
ApiError current_api_error();

}  // namespace bitsmith

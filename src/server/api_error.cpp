#include "server/api_error.h"

#include <new>

#include "base/error.h"

namespace bitsmith {

ApiError current_api_error() {
  try {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (const Error& error) {
    return {error.kind() == ErrorKind::kInput ? 400 : 500, error.what()};
  } catch (const std::bad_alloc&) {
    return {503, "the server has no memory left for this request; send a smaller one, or try again later"};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

}  // namespace bitsmith

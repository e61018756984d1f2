#include "base/sha256.h"

#include <openssl/evp.h>

#include "base/error.h"

namespace bitsmith {

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  BITSMITH_CHECK(context_ && EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) == 1);
}

Sha256& Sha256::add(const void* data, size_t bytes) {
  BITSMITH_CHECK(EVP_DigestUpdate(context_.get(), data, bytes) == 1);
  return *this;
}

std::string Sha256::finish() {
  unsigned char digest[32];
  BITSMITH_CHECK(EVP_DigestFinal_ex(context_.get(), digest, nullptr) == 1);
  std::string hex;
  for (const unsigned char byte : digest) hex += fmt::format("{:02x}", byte);
  return hex;
}

}  // namespace bitsmith

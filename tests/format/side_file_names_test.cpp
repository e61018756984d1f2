#include "format/side_file_names.h"

#include <gtest/gtest.h>

namespace bitsmith {
namespace {

TEST(SideFileNames, TakeLicencesInAnySpellingAndNamedTemplates) {
  for (const char* name : {"LICENSE",
                           "licence",
                           "License.md",
                           "LICENSE.TXT",
                           "LICENSE.MIT",
                           "LICENSE-APACHE-2.0",
                           "MODEL_LICENSE.pdf",
                           "LICENSE-Falcon",
                           "llama3.1_license.txt",
                           "Notice",
                           "third_party_notices.txt",
                           "COPYING",
                           "use_policy.md",
                           "USAGE_POLICY",
                           "LICENSE.falcon",
                           "LICENSE.rtf",
                           "License-InternLM.md",
                           "NOTICE.smollm.txt",
                           "license_yi.txt",
                           "COPYING.LIB",
                           "Gemma Terms of Use.md",
                           "added_tokens.json",
                           "additional_chat_templates/rag.jinja"}) {
    EXPECT_TRUE(is_text_side_file(name)) << name;
  }
}

TEST(SideFileNames, LeaveAUsersOwnFiles) {
  for (const char* name :
       {"licenses.csv", "license-plates.jpg", "license-plates.txt", "LICENSE.JPG", "license.py",
        "NOTICE_to_tenants.docx", "policy.pt", "license.key", "license_keys.txt", "terms.txt", "._LICENSE", "",
        "onnx/tokenizer.json", "additional_chat_templates/notes.txt", "additional_chat_templates/../x.jinja"}) {
    EXPECT_FALSE(is_text_side_file(name)) << name;
  }
}

}  // namespace
}  // namespace bitsmith

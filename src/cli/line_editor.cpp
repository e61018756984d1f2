#include "cli/line_editor.h"

#include <histedit.h>

#include <atomic>
#include <clocale>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "base/system.h"

namespace bitsmith {

namespace {

std::atomic<bool> ctrl_c_pressed = false;

char* first_line_prompt(EditLine*) { return const_cast<char*>(">>> "); }
char* next_line_prompt(EditLine*) { return const_cast<char*>("... "); }

// libedit drops what the locale cannot decode, and the tokenizer takes only UTF-8.
void use_utf8_locale() {
  for (const char* name : {"", "C.UTF-8", "en_US.UTF-8"}) {
    if (std::setlocale(LC_CTYPE, name) != nullptr && MB_CUR_MAX > 1) return;
  }
}

}  // namespace

LineEditor::LineEditor() {
  if (!is_terminal(0) || !is_terminal(1)) return;
  use_utf8_locale();
  std::signal(SIGINT, [](int) { ctrl_c_pressed = true; });
  HistEvent event;
  history_ = history_init();
  history(history_, &event, H_SETSIZE, 1000);
  editor_ = el_init("bitsmith", stdin, stdout, stderr);
  el_set(editor_, EL_EDITOR, "emacs");
  el_set(editor_, EL_SIGNAL, 1);
  el_set(editor_, EL_HIST, history, history_);
  el_source(editor_, nullptr);
}

LineEditor::~LineEditor() {
  if (!interactive()) return;
  el_end(editor_);
  history_end(history_);
  std::signal(SIGINT, SIG_DFL);
}

bool LineEditor::interrupted() { return ctrl_c_pressed; }

std::optional<std::string> LineEditor::read_line() {
  std::string line;
  if (interactive()) {
    int count = 0;
    const char* typed = el_gets(editor_, &count);
    if (typed == nullptr) {
      std::fputs("\n", stdout);
      return std::nullopt;
    }
    line = typed;
  } else if (!std::getline(std::cin, line)) {
    return std::nullopt;
  }
  while (line.ends_with('\n') || line.ends_with('\r')) line.pop_back();
  if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
  if (HistEvent event; interactive() && !line.empty()) history(history_, &event, H_ENTER, line.c_str());
  return line;
}

std::optional<std::string> LineEditor::read_message() {
  std::string message;
  while (true) {
    ctrl_c_pressed = false;
    if (interactive()) el_set(editor_, EL_PROMPT, message.empty() ? first_line_prompt : next_line_prompt);
    const std::optional<std::string> line = read_line();
    if (ctrl_c_pressed) return "";
    if (!line) return message.empty() ? std::nullopt : std::optional(message);
    message += *line;
    if (!message.ends_with('\\')) return message;
    message.back() = '\n';
  }
}

}  // namespace bitsmith

// Preloaded into the program, it brings about what the environment asks for:
//   KILL_AT_CHANGE=N  a kill just before the Nth rename or removal
//   FULL_AT=NAME      a full disk for a rename to that name
//   OTHER_DISK=TEXT   paths with that text lie on another disk
//   NO_LOCKS=flock    a disk without flock; NO_LOCKS=all, one without record locks too
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static void count_change(void) {
  static int changes;
  const char* last = getenv("KILL_AT_CHANGE");
  if (last && ++changes == atoi(last)) raise(SIGKILL);
}

int rename(const char* from, const char* to) {
  count_change();
  const char *full = getenv("FULL_AT"), *name = strrchr(to, '/');
  if (full && strcmp(name ? name + 1 : to, full) == 0) return errno = ENOSPC, -1;
  const char* apart = getenv("OTHER_DISK");
  if (apart && strstr(to, apart) && !strstr(from, apart)) return errno = EXDEV, -1;
  return REAL(rename)(from, to);
}

int remove(const char* path) {
  count_change();
  return REAL(remove)(path);
}

int unlinkat(int folder, const char* path, int flags) {
  count_change();
  return REAL(unlinkat)(folder, path, flags);
}

int flock(int descriptor, int operation) {
  if (!getenv("NO_LOCKS")) return REAL(flock)(descriptor, operation);
  errno = ENOSYS;
  return -1;
}

int fcntl(int descriptor, int command, ...) {
  va_list rest;
  va_start(rest, command);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  const char* missing = getenv("NO_LOCKS");
  if (missing && strcmp(missing, "all") == 0 && (command == F_OFD_SETLK || command == F_OFD_SETLKW)) {
    errno = ENOLCK;
    return -1;
  }
  return REAL(fcntl)(descriptor, command, argument);
}

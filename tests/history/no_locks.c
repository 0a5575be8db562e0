/* Preloaded into a test's own process: record locks fail, as on NFS without a lock daemon or Lustre without flock. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>

#define REFUSING(name)                                                                   \
  int refusing_##name(int file, int command, void *argument) __asm__(#name);             \
  int refusing_##name(int file, int command, void *argument) {                           \
    if (command == F_SETLK || command == F_SETLKW || command == F_GETLK) {               \
      errno = atoi(getenv("LOCK_ERRNO"));                                                \
      return -1;                                                                         \
    }                                                                                    \
    return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, #name))(file, command, argument);   \
  }

REFUSING(fcntl)
REFUSING(fcntl64)

#include "base/isa.h"

#include <cstdlib>
#include <string>

#include "base/error.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace bitsmith {

#if defined(__x86_64__)
namespace {

// Linux lets a process use the tile registers only once it has asked.
bool enable_amx() {
#if defined(__linux__)
  constexpr unsigned kAmxBf16 = 1U << 22, kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (edx & kAmxBf16) != 0 &&
         __builtin_cpu_supports("avx512bf16") && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace
#endif

std::string_view isa_name(Isa isa) {
  constexpr std::string_view kNames[] = {"portable", "avx2",       "avx512",      "avx512-vnni",
                                         "neon",     "avx512-amx", "avx512-bf16", "neon-i8mm"};
  return kNames[static_cast<int>(isa)];
}

bool isa_supported(Isa isa) {
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == Isa::kAvx2) return has_avx2;
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl");
  if (isa == Isa::kAvx512) return has_avx512;
  const bool has_byte_dots = has_avx512 && __builtin_cpu_supports("avx512vnni");
  if (isa == Isa::kAvx512Vnni) return has_byte_dots;
  // On Intel's processors these products are no faster than those of floats.
  if (isa == Isa::kAvx512Bf16) return has_byte_dots && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
  static const bool has_amx = has_byte_dots && enable_amx();
  if (isa == Isa::kAvx512Amx) return has_amx;
#elif defined(__aarch64__) && defined(__linux__)
  if (isa == Isa::kNeon) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  if (isa == Isa::kNeonI8mm) return (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (isa == Isa::kNeon) return true;
  int present = 0;
  size_t size = sizeof(present);
  if (isa == Isa::kNeonI8mm)
    return sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, nullptr, 0) == 0 && present != 0;
#endif
  return isa == Isa::kPortable;
}

Isa active_isa() {
  const char* variable = std::getenv("BITSMITH_ISA");
  const std::string_view forced = variable == nullptr ? "" : variable;
  Isa best = Isa::kPortable;
  std::string supported;
  for (const Isa isa : kAllIsas) {
    if (!isa_supported(isa)) continue;
    if (isa_name(isa) == forced) return isa;
    best = isa;
    supported += fmt::format("{}{}", supported.empty() ? "" : ", ", isa_name(isa));
  }
  if (!forced.empty()) fail(ErrorKind::kUsage, "BITSMITH_ISA is '{}'; this processor runs {}", forced, supported);
  return best;
}

}  // namespace bitsmith

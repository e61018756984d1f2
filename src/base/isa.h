#pragma once

#include <string_view>

namespace bitsmith {

enum class Isa { kPortable, kAvx2, kAvx512, kAvx512Vnni, kNeon, kAvx512Amx, kAvx512Bf16 };
inline constexpr Isa kAllIsas[] = {Isa::kPortable,   Isa::kAvx2,      Isa::kAvx512, Isa::kAvx512Vnni,
                                   Isa::kAvx512Bf16, Isa::kAvx512Amx, Isa::kNeon};

// portable, avx2, avx512, avx512-vnni, avx512-bf16, avx512-amx or neon.
std::string_view isa_name(Isa isa);
// From the processor's feature bits.
bool isa_supported(Isa isa);
// The best supported set, or the one that the variable BITSMITH_ISA names. An unsupported choice is an error.
Isa active_isa();

}  // namespace bitsmith

// Declares `const Table& name()` in the namespace of each instruction set, for a kernel file to define,
// and defines `name(Isa)` to choose among them. Use it inside namespace bitsmith.
// VNNI, bf16 and AMX matter only to some products, so the AVX-512 sets share all else.
#define BITSMITH_KERNELS_IN(isa, Table, name) \
  namespace isa {                             \
  const Table& name();                        \
  }
#if defined(__x86_64__)
#define BITSMITH_DECLARE_KERNELS(Table, name)                 \
  BITSMITH_KERNELS_IN(portable, Table, name)                  \
  BITSMITH_KERNELS_IN(avx2, Table, name)                      \
  BITSMITH_KERNELS_IN(avx512, Table, name)                    \
  inline const Table& name(Isa isa) {                         \
    if (isa == Isa::kPortable) return portable::name();       \
    return isa == Isa::kAvx2 ? avx2::name() : avx512::name(); \
  }
#elif defined(__aarch64__)
#define BITSMITH_DECLARE_KERNELS(Table, name) \
  BITSMITH_KERNELS_IN(portable, Table, name)  \
  BITSMITH_KERNELS_IN(neon, Table, name)      \
  inline const Table& name(Isa isa) { return isa == Isa::kNeon ? neon::name() : portable::name(); }
#else
#define BITSMITH_DECLARE_KERNELS(Table, name) \
  BITSMITH_KERNELS_IN(portable, Table, name)  \
  inline const Table& name(Isa) { return portable::name(); }
#endif

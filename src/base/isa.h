#pragma once

#include <string_view>

namespace bitsmith {

enum class Isa { kPortable, kAvx2, kAvx512, kAvx512Vnni, kNeon, kAvx512Amx, kAvx512Bf16, kNeonI8mm };
inline constexpr Isa kAllIsas[] = {Isa::kPortable,   Isa::kAvx2,      Isa::kAvx512, Isa::kAvx512Vnni,
                                   Isa::kAvx512Bf16, Isa::kAvx512Amx, Isa::kNeon,   Isa::kNeonI8mm};

// portable, avx2, avx512, avx512-vnni, avx512-bf16, avx512-amx, neon or neon-i8mm.
std::string_view isa_name(Isa isa);
// From the processor's feature bits.
bool isa_supported(Isa isa);
inline bool has_vnni(Isa isa) { return isa == Isa::kAvx512Vnni || isa == Isa::kAvx512Bf16 || isa == Isa::kAvx512Amx; }
// The best supported set, or the one that the variable BITSMITH_ISA names. An unsupported choice is an error.
Isa active_isa();

}  // namespace bitsmith

// Declares `const Table& name()` in the namespace of each instruction set, for a kernel file to define,
// and defines `name(Isa)` to choose among them. Use it inside namespace bitsmith.
// VNNI, bf16, AMX and i8mm matter only to some products, so their sets share all else with avx512 or neon.
// The second macro is for a table whose file is compiled for VNNI as well.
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
#define BITSMITH_DECLARE_VNNI_KERNELS(Table, name)               \
  BITSMITH_KERNELS_IN(portable, Table, name)                     \
  BITSMITH_KERNELS_IN(avx2, Table, name)                         \
  BITSMITH_KERNELS_IN(avx512, Table, name)                       \
  BITSMITH_KERNELS_IN(avx512_vnni, Table, name)                  \
  inline const Table& name(Isa isa) {                            \
    if (isa == Isa::kPortable) return portable::name();          \
    if (isa == Isa::kAvx2) return avx2::name();                  \
    return has_vnni(isa) ? avx512_vnni::name() : avx512::name(); \
  }
#elif defined(__aarch64__)
#define BITSMITH_DECLARE_VNNI_KERNELS BITSMITH_DECLARE_KERNELS
#define BITSMITH_DECLARE_KERNELS(Table, name) \
  BITSMITH_KERNELS_IN(portable, Table, name)  \
  BITSMITH_KERNELS_IN(neon, Table, name)      \
  inline const Table& name(Isa isa) { return isa == Isa::kPortable ? portable::name() : neon::name(); }
#else
#define BITSMITH_DECLARE_VNNI_KERNELS BITSMITH_DECLARE_KERNELS
#define BITSMITH_DECLARE_KERNELS(Table, name) \
  BITSMITH_KERNELS_IN(portable, Table, name)  \
  inline const Table& name(Isa) { return portable::name(); }
#endif

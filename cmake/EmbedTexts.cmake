# Run as a script: writes OUTPUT, which defines shipped_pieces() with every file under TEXTS/USE/KIND.
file(GLOB files RELATIVE ${TEXTS} ${TEXTS}/*/*/*.txt ${TEXTS}/*/*/*.json)
file(WRITE ${OUTPUT} "#include \"corpus/shipped_pieces.h\"\n\n"
                     "std::span<const bitsmith::ShippedPiece> bitsmith::shipped_pieces() {\n"
                     "  static const ShippedPiece kPieces[] = {\n")
foreach(path IN LISTS files)
  file(READ ${TEXTS}/${path} text)
  string(REPLACE "/" "\", \"" names ${path})
  file(APPEND ${OUTPUT} "{\"${names}\", R\"shipped_piece(${text})shipped_piece\"},\n")
endforeach()
file(APPEND ${OUTPUT} "  };\n  return kPieces;\n}\n")

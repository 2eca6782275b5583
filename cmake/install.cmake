# `cmake --install` gives the usual layout. A wheel takes the component `wheel`: the same files, under ingot/.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

write_basic_package_version_file(ingot-config-version.cmake COMPATIBILITY SameMajorVersion)
set_target_properties(libingot PROPERTIES EXPORT_NAME ingot)
set_target_properties(ingot_torch PROPERTIES EXPORT_NAME torch)

# The files for CMake and pkg-config find the rest from where they lie, so an installed tree can be moved.
function(install_runtime component bin lib include)
  set(part COMPONENT ${component} ${ARGN})
  install(TARGETS ingot_command DESTINATION ${bin} ${part})
  install(TARGETS libingot ingot_torch EXPORT ${component} LIBRARY DESTINATION ${lib} ${part}
          INCLUDES DESTINATION ${include})
  install(TARGETS triton_ingot LIBRARY DESTINATION ${lib} ${part})
  install(DIRECTORY include/ DESTINATION ${include} ${part})

  install(EXPORT ${component} FILE ingot-config.cmake NAMESPACE ingot:: DESTINATION ${lib}/cmake/ingot ${part})
  install(FILES ${PROJECT_BINARY_DIR}/ingot-config-version.cmake DESTINATION ${lib}/cmake/ingot ${part})

  cmake_path(ABSOLUTE_PATH lib BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE full_lib)
  cmake_path(ABSOLUTE_PATH include BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE full_include)
  file(RELATIVE_PATH include_from_lib ${full_lib} ${full_include})
  configure_file(cmake/ingot.pc.in ${component}/ingot.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${component}/ingot.pc DESTINATION ${lib}/pkgconfig ${part})
endfunction()

install_runtime(runtime ${CMAKE_INSTALL_BINDIR} ${CMAKE_INSTALL_LIBDIR} ${CMAKE_INSTALL_INCLUDEDIR})

if(SKBUILD)
  install(TARGETS _core DESTINATION ingot COMPONENT wheel EXCLUDE_FROM_ALL)
  install(TARGETS _ir DESTINATION ingot/_compiler COMPONENT wheel EXCLUDE_FROM_ALL)
  install_runtime(wheel ${SKBUILD_SCRIPTS_DIR} ingot/lib ingot/include EXCLUDE_FROM_ALL)
endif()

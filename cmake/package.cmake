# The public headers, and what `find_package(crossdock)` reads.

include(CMakePackageConfigHelpers)

# In a wheel, the Python package's folder is the prefix.
if(SKBUILD)
  set(header_folder crossdock/include)
  set(config_folder crossdock/share/cmake/crossdock)
else()
  set(header_folder "${CMAKE_INSTALL_INCLUDEDIR}")
  set(config_folder "${CMAKE_INSTALL_LIBDIR}/cmake/crossdock")
endif()

if(OPENSSL_USE_STATIC_LIBS)
  target_sources(crossdock PRIVATE cmake/static_openssl.cc)
endif()

target_compile_features(crossdock INTERFACE cxx_std_20)
install(TARGETS crossdock EXPORT crossdock LIBRARY DESTINATION "${library_folder}"
        INCLUDES DESTINATION "${header_folder}")
install(DIRECTORY engine/include/crossdock DESTINATION "${header_folder}" FILES_MATCHING PATTERN "*.h")
install(EXPORT crossdock NAMESPACE crossdock:: FILE crossdockTargets.cmake DESTINATION "${config_folder}")

write_basic_package_version_file(package/crossdockConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/crossdockConfig.cmake "${PROJECT_BINARY_DIR}/package/crossdockConfigVersion.cmake"
        DESTINATION "${config_folder}")

cmake_language(DEFER CALL include cmake/left_out.cmake)

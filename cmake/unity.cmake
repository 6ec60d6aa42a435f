# Each folder of a target is compiled as one file, in a fraction of the time, so its sources can't share a private name.
# The backends' folders are small, and count as one.
# -DCMAKE_UNITY_BUILD=OFF makes rebuilding one source quicker.

option(CMAKE_UNITY_BUILD "Compile each folder as one file" ON)

function(compile_by_folder)
  get_directory_property(targets BUILDSYSTEM_TARGETS)
  foreach(target ${targets})
    set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "\\.cc$")
    foreach(source ${sources})
      cmake_path(RELATIVE_PATH source BASE_DIRECTORY "${PROJECT_SOURCE_DIR}" OUTPUT_VARIABLE relative)
      cmake_path(GET relative PARENT_PATH folder)
      string(REPLACE "/" "_" folder "${folder}")
      if(relative MATCHES "^backends/")
        set(folder backends)
      endif()
      set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${folder}")
    endforeach()
  endforeach()
endfunction()

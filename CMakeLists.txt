cmake_minimum_required(VERSION 3.20.6...3.28.0 FATAL_ERROR)

project(SpAEM)

# A publisher fills in the URLs: see docs/publishing.md.
set(EXTENSION_HOMEPAGE "")
set(EXTENSION_ICONURL "")
set(EXTENSION_SCREENSHOTURLS "")
set(EXTENSION_CATEGORY "Segmentation")
set(EXTENSION_CONTRIBUTORS "The SpAEM contributors")
set(EXTENSION_DESCRIPTION "Outlines the prostate in ultrasound to give its volume and PSA density, and divides brain \
MRI into CSF, grey and white matter. Research software, not a medical device.")
set(EXTENSION_DEPENDS "NA")
set(EXTENSION_LICENSE_FILE ${CMAKE_CURRENT_SOURCE_DIR}/LICENSE)
set(EXTENSION_README_FILE ${CMAKE_CURRENT_SOURCE_DIR}/README.md)

find_package(Slicer REQUIRED)
include(${Slicer_USE_FILE})

add_subdirectory(SpAEMSegment)
add_subdirectory(SpAEMPrior)

install(FILES LICENSE NOTICE DESTINATION ${Slicer_INSTALL_SHARE_DIR} COMPONENT RuntimeLibraries)

include(${Slicer_EXTENSION_GENERATE_CONFIG})
include(${Slicer_EXTENSION_CPACK})

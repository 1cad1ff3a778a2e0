# Slicer leaves out, without a word, any file that these lists miss. Testing/test_packaging.py checks them.
file(GLOB_RECURSE scripts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.py)
file(GLOB_RECURSE resources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} Resources/*.png Resources/*.ui)

slicerMacroBuildScriptedModule(NAME SpAEMPrior SCRIPTS ${scripts} RESOURCES ${resources} WITH_GENERIC_TESTS)

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT SpAEMPrior.py)
endif()

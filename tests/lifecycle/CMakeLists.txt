muster_add_tests()

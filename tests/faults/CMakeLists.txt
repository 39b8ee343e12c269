muster_add_tests()
target_link_options(faults_allocation_test PRIVATE
                    LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=strdup,--wrap=free)
target_link_options(faults_half_made_test PRIVATE LINKER:--wrap=mu_group_create_child)
target_link_options(faults_backing_test PRIVATE LINKER:--wrap=mu_links_send)

/* Reading the launchers' variables. */
#include "store/launcher.h"
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

static mu_launcher launcher;
static mu_launcher_store store;

static muster_status read_from(const char *const *settings) {
    clearenv();
    for (; *settings; settings++)
        putenv((char *)*settings);
    muster_status status = mu_launcher_read(&launcher);
    return status == MUSTER_OK ? mu_launcher_find_store(&launcher, &store) : status;
}

#define READ(...) read_from((const char *const[]){__VA_ARGS__, NULL})
#define MASTER "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500"
#define OPEN_MPI "OMPI_COMM_WORLD_RANK=3", "OMPI_COMM_WORLD_SIZE=8", "OMPI_COMM_WORLD_LOCAL_RANK=1"
#define SLURM "SLURM_PROCID=5", "SLURM_NTASKS=6", "SLURM_LOCALID=2", "SLURM_JOB_ID=77"

static bool is_place(int rank, int size, int local_rank) {
    return memcmp(&launcher.place, &(mu_place){rank, size, local_rank}, sizeof(mu_place)) == 0;
}

TEST(the_innermost_launcher_wins) {
    CHECK_OK(READ(MASTER, SLURM, "SLURM_STEP_ID=0", OPEN_MPI, "RANK= 1 ", "WORLD_SIZE=2\r\n"));
    CHECK(is_place(1, 2, 1) && !store.is_hosted_by_launcher);
    CHECK_OK(READ(MASTER, SLURM, "SLURM_STEP_ID=0", OPEN_MPI, "RANK="));
    CHECK(is_place(3, 8, 1));
    CHECK_OK(
        READ(MASTER, SLURM, "SLURM_STEP_ID=0", "PMI_RANK=1", "PMI_SIZE=3", "MPI_LOCALRANKID=0"));
    CHECK(is_place(1, 3, 0));
    CHECK_OK(READ(MASTER, SLURM, "SLURM_STEP_ID=0", "PMI_RANK=5", "PMI_SIZE=6"));
    CHECK(is_place(5, 6, 2));
}

TEST(a_slurm_script_or_shell_is_no_rank) {
    CHECK_OK(READ(MASTER, SLURM));
    CHECK(is_place(0, 1, 0));
    CHECK_OK(READ(MASTER, SLURM, "SLURM_STEP_ID=4294967290"));
    CHECK(is_place(0, 1, 0));
}

TEST(a_slurm_step_meets_on_its_first_node) {
    static const char *const cases[][2] = {
        {"SLURM_STEP_NODELIST=n1,n2", "n1"},
        {"SLURM_STEP_NODELIST=gpu[07-09,12]-ib,login1", "gpu07-ib"},
        {"SLURM_STEP_NODELIST=a-b,c[1-2]", "a-b"},
        {"SLURM_STEP_NODELIST=r[1,3]n[04-08]", "r1n04"},
        {"SLURM_STEP_NODELIST=cut[1", "cut1"},
    };
    for (size_t i = 0; i < MU_LENGTH(cases); i++) {
        CHECK_OK(READ(SLURM, "SLURM_STEP_ID=0", "SLURM_STEP_TASKS_PER_NODE=3(x2)", cases[i][0]));
        CHECK(strcmp(store.endpoint.name, cases[i][1]) == 0);
    }
    mu_launcher_store first_step = store;
    CHECK_OK(READ(SLURM, "SLURM_STEP_ID=1", cases[0][0]));
    CHECK(store.job != first_step.job && store.endpoint.port != first_step.endpoint.port);
    CHECK_OK(READ(SLURM, "SLURM_STEP_ID=1", cases[0][0], "MASTER_PORT=1234"));
    CHECK_TEXT(store.endpoint.label, "n1:1234");
    CHECK_OK(READ(SLURM, "SLURM_STEP_ID=1", "SLURM_STEP_TASKS_PER_NODE=6"));
    CHECK_EQ(store.endpoint.kind, MU_LOCAL_STORE);
}

TEST(open_mpi_meets_where_mpirun_runs_or_says_what_to_set) {
    CHECK_OK(
        READ(OPEN_MPI, "OMPI_MCA_orte_hnp_uri=9.0;tcp://127.0.0.5,127.0.0.6:4;tcp6://[::1]:5"));
    CHECK_TEXT(store.endpoint.label, "127.0.0.5:2");
    CHECK_OK(READ(OPEN_MPI, "OMPI_MCA_orte_hnp_uri=9.0;tcp6://[::1]:5"));
    CHECK_TEXT(store.endpoint.label, "[::1]:2");
    CHECK_ERROR(READ(OPEN_MPI, "PMIX_NAMESPACE=prterun-n1-5@1"), MUSTER_ERR_INVALID,
                "mpirun -x MASTER_ADDR=");
    CHECK_OK(READ(OPEN_MPI, "PMIX_NAMESPACE=prterun-n1-5@1", "MASTER_ADDR=n1"));
    CHECK_TEXT(store.endpoint.label, "n1:2");
}

TEST(bad_values_name_their_variable) {
    static const char *const cases[][2] = {
        {"RANK=2", "RANK must be a whole number from 0 to 1, not \"2\""},
        {"RANK=1.0", "RANK must be"},
        {"RANK=", "WORLD_SIZE is set but RANK is not"},
        {"WORLD_SIZE= ", "RANK is set but WORLD_SIZE is not"},
        {"WORLD_SIZE=0", "WORLD_SIZE must be"},
        {"LOCAL_RANK=-1", "LOCAL_RANK must be"},
        {"MASTER_PORT=0", "MASTER_PORT must be"},
        {"MASTER_PORT=", "MASTER_PORT is not set"},
        {"MASTER_ADDR=", "MASTER_ADDR is not set"},
        {"MASTER_ADDR=node1:29500", "MASTER_ADDR must be a host name or an IP address"},
    };
    for (size_t i = 0; i < MU_LENGTH(cases); i++)
        CHECK_ERROR(READ(MASTER, "RANK=0", "WORLD_SIZE=2", cases[i][0]), MUSTER_ERR_INVALID,
                    cases[i][1]);
}

#include "store/launcher.h"

#include "base/error.h"
#include "store/job_identity.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Ports derived from a job lie below the range that Linux hands out by itself. */
enum { FIRST_DERIVED_PORT = 20000, DERIVED_PORTS = 9000 };

typedef struct mu_launcher_kind {
    const char *rank;
    const char *size;
    const char *local_rank;
    const char *local_size;
    void (*identify)(mu_job_identity *identity);
    const char *how_to_set; /* MASTER_ADDR and MASTER_PORT */
} mu_launcher_kind;

enum { TORCHRUN, OPEN_MPI, MPICH, SLURM };

/* Launchers nest, so the innermost comes first. */
static const mu_launcher_kind kinds[] = {
    [TORCHRUN] = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", NULL, NULL},
    [OPEN_MPI] = {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                  "OMPI_COMM_WORLD_LOCAL_SIZE", mu_identify_open_mpi_job,
                  "mpirun -x MASTER_ADDR=HOST -x MASTER_PORT=29500"},
    [MPICH] = {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", mu_identify_mpich_job,
               "mpirun -genv MASTER_ADDR HOST -genv MASTER_PORT 29500"},
    [SLURM] = {"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE",
               mu_identify_slurm_job, "MASTER_ADDR=HOST MASTER_PORT=29500 srun"},
};

/* NULL if it is unset or blank. */
static const char *value_of(const char *variable) {
    const char *value = getenv(variable);
    return value && value[strspn(value, " \t\r\n")] ? value : NULL;
}

static bool holds_word(const char *variable, const char *word) {
    char trimmed[32];
    const char *value = value_of(variable);
    return value && mu_text_trim(value, trimmed, sizeof trimmed) && strcasecmp(trimmed, word) == 0;
}

static bool holds_number(const char *variable, int64_t lowest, int64_t highest) {
    const char *value = value_of(variable);
    return value && mu_text_to_integer(value, lowest, highest, &(int64_t){0});
}

/* Leaves `number` alone if the variable is unset. */
static muster_status read_number(const char *variable, int lowest, int highest, int *number) {
    const char *value = value_of(variable);
    int64_t parsed = *number;
    if (value && !mu_text_to_integer(value, lowest, highest, &parsed)) {
        char wanted[64];
        mu_text text = MU_TEXT(wanted);
        mu_text_add(&text, "a whole number from %d to %d", lowest, highest);
        return mu_refuse_text(variable, wanted, value);
    }
    *number = (int)parsed;
    return MUSTER_OK;
}

/* A batch script or an interactive shell has the variables of task 0 too, but no peers. */
static bool is_slurm_task(void) {
    return value_of(kinds[SLURM].rank) && value_of(kinds[SLURM].size) &&
           (!value_of("SLURM_JOB_ID") || holds_number("SLURM_STEP_ID", 0, INT32_MAX));
}

static const mu_launcher_kind *detect(void) {
    if (value_of(kinds[TORCHRUN].rank))
        return &kinds[TORCHRUN];
    if (value_of(kinds[OPEN_MPI].rank))
        return &kinds[OPEN_MPI];
    /* srun sets PMI_RANK as well, but not MPICH's local rank. */
    if (value_of(kinds[MPICH].rank) && (value_of(kinds[MPICH].local_rank) || !is_slurm_task()))
        return &kinds[MPICH];
    if (is_slurm_task())
        return &kinds[SLURM];
    return value_of(kinds[TORCHRUN].size) ? &kinds[TORCHRUN] : NULL;
}

/* Kubernetes' operators then set the rank and the size, and nothing about ranks of one machine. */
static bool is_one_pod_for_each_rank(const mu_launcher_kind *kind) {
    return value_of("KUBERNETES_SERVICE_HOST") && !value_of(kind->local_rank);
}

muster_status mu_launcher_read(mu_launcher *launcher) {
    const mu_launcher_kind *kind = detect();
    mu_place place = {.size = 1};
    *launcher = (mu_launcher){.place = place};
    if (!kind)
        return MUSTER_OK;
    bool has_rank = value_of(kind->rank) != NULL;
    if (!has_rank || !value_of(kind->size))
        return mu_error(MUSTER_ERR_INVALID, "%s is set but %s is not",
                        has_rank ? kind->rank : kind->size, has_rank ? kind->size : kind->rank);
    MU_TRY(read_number(kind->size, 1, MU_LARGEST_WORLD, &place.size));
    int last_rank = mu_launcher_is_spare() ? INT32_MAX : place.size - 1;
    MU_TRY(read_number(kind->rank, 0, last_rank, &place.rank));
    place.local_rank = place.rank;
    MU_TRY(read_number(kind->local_rank, 0, MU_LARGEST_WORLD, &place.local_rank));
    bool is_on_one_machine = holds_number(kind->local_size, place.size, place.size);
    bool tells = value_of(kind->local_size) || is_one_pod_for_each_rank(kind);
    *launcher = (mu_launcher){kind, place, is_on_one_machine,
                              tells && !is_on_one_machine && place.size > 1};
    return MUSTER_OK;
}

static muster_status ask_for_address(const mu_launcher *launcher, const char *variable) {
    const char *example = launcher->kind ? launcher->kind->how_to_set : NULL;
    return mu_error(MUSTER_ERR_INVALID,
                    "the ranks cannot find each other, for %s is not set: set MASTER_ADDR to rank "
                    "0's machine and MASTER_PORT to a free port on it%s%s, or pass a rendezvous",
                    variable, example ? ", as in " : "", example ? example : "");
}

muster_status mu_launcher_find_store(const mu_launcher *launcher, mu_launcher_store *store) {
    mu_job_identity identity = {0};
    const char *host = value_of("MASTER_ADDR");
    int port = 0;
    *store = (mu_launcher_store){0};
    MU_TRY(read_number("MASTER_PORT", 1, UINT16_MAX, &port));
    if (host && port) {
        store->is_hosted_by_launcher = holds_word("TORCHELASTIC_USE_AGENT_STORE", "True");
        store->outlives_restarts =
            store->is_hosted_by_launcher && !holds_word("TORCHELASTIC_RUN_ID", "muster");
        return mu_endpoint_tcp(host, port, "MASTER_ADDR", &store->endpoint);
    }
    if (launcher->kind && launcher->kind->identify)
        launcher->kind->identify(&identity);
    store->job = identity.job;
    if (identity.job && launcher->is_on_one_machine) {
        mu_endpoint_local(identity.job, &store->endpoint);
        return MUSTER_OK;
    }
    if (!host && !*identity.first_host)
        return ask_for_address(launcher, "MASTER_ADDR");
    if (!port && !identity.job)
        return ask_for_address(launcher, "MASTER_PORT");
    return mu_endpoint_tcp(host ? host : identity.first_host,
                           port ? port : FIRST_DERIVED_PORT + (int)(identity.job % DERIVED_PORTS),
                           host ? "MASTER_ADDR" : "the job's first machine", &store->endpoint);
}

bool mu_launcher_is_spare(void) {
    return holds_word("MUSTER_SPARE", "1");
}

int mu_launcher_restart_count(void) {
    int count = 0;
    read_number("MUSTER_RESTART_COUNT", 0, INT32_MAX, &count);
    return count;
}

#include "gpu/words.h"

enum { WORDS_PER_PAGE = 1000 };

/* Freeing pinned memory waits for the whole GPU, so pages last as long as their lane. */
struct mu_word_page {
    mu_word_page *next;
    int used;
    _Atomic uint32_t words[WORDS_PER_PAGE];
};

static muster_status allocate_page(const mu_cuda *cuda, mu_word_page **page) {
    int mode = mu_cuda_relax(cuda);
    muster_status status = MU_CUDA(cuda, cuMemHostAlloc, (void **)page, sizeof **page,
                                   MU_CUDA_HOST_PORTABLE_AND_MAPPED);
    mu_cuda_restore_mode(cuda, mode);
    if (status == MUSTER_OK)
        memset(*page, 0, sizeof **page);
    return status;
}

muster_status mu_lane_take_word(mu_lane *lane, _Atomic uint32_t **word) {
    mu_gpu *gpu = lane->gpu;
    mu_word_page *page = NULL;
    while (!*word) {
        mu_ledger_lock(gpu->ledger);
        if (page) {
            page->next = lane->word_pages;
            lane->word_pages = page;
        }
        page = lane->word_pages;
        if (page && page->used < WORDS_PER_PAGE)
            *word = &page->words[page->used++];
        mu_ledger_unlock(gpu->ledger);
        if (!*word)
            MU_TRY(allocate_page(&gpu->cuda, &page));
    }
    return MUSTER_OK;
}

void mu_lane_free_words(mu_lane *lane) {
    while (lane->word_pages) {
        mu_word_page *page = lane->word_pages;
        lane->word_pages = page->next;
        lane->gpu->cuda.cuMemFreeHost(page);
    }
}

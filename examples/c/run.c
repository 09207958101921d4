/* Runs any model on zeros, prints its results, and times it: run MODEL [CALLS] */

#include <corten.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static void check(corten_error *error) {
    if (error) {
        fprintf(stderr, "%s\n", corten_error_message(error));
        corten_error_free(error);
        exit(1);
    }
}

static void *zeroed(size_t bytes) {
    void *memory = calloc(bytes + 1, 1);
    if (!memory) {
        perror("calloc");
        exit(1);
    }
    return memory;
}

/* Each open size is 1. */
static corten_tensor zeros_for(const corten_port *port) {
    int64_t *shape = zeroed(port->rank * sizeof *shape);
    size_t bytes = corten_dtype_size(port->dtype);
    for (size_t axis = 0; axis < port->rank; axis++) {
        shape[axis] = port->shape[axis] < 0 ? 1 : port->shape[axis];
        bytes *= (size_t)shape[axis];
    }
    return (corten_tensor){port->name, port->dtype, port->rank, shape, zeroed(bytes), bytes};
}

static void print(const corten_tensor *tensor) {
    printf("%s [", tensor->name);
    for (size_t axis = 0; axis < tensor->rank; axis++) printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
    printf("]");
    size_t floats = tensor->dtype == CORTEN_FLOAT32 ? tensor->bytes / sizeof(float) : 0;
    for (size_t at = 0; at < floats && at < 8; at++) printf(" %g", ((const float *)tensor->data)[at]);
    puts(floats > 8 ? " ..." : "");
}

static double seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        fprintf(stderr, "usage: %s MODEL [CALLS]\n", argv[0]);
        return 2;
    }
    corten_model *model;
    check(corten_model_load(argv[1], NULL, &model));

    size_t count = corten_model_input_count(model);
    corten_tensor *inputs = zeroed(count * sizeof *inputs);
    for (size_t at = 0; at < count; at++) inputs[at] = zeros_for(corten_model_input(model, at));

    corten_results *results;
    check(corten_model_run(model, inputs, count, &results));
    for (size_t at = 0; at < corten_results_count(results); at++) print(corten_results_get(results, at));
    corten_results_free(results);

    int calls = argc > 2 ? atoi(argv[2]) : 0;
    double start = seconds();
    for (int call = 0; call < calls; call++) {
        check(corten_model_run(model, inputs, count, &results));
        corten_results_free(results);
    }
    if (calls > 0) printf("%.4f ms a call\n", 1e3 * (seconds() - start) / calls);

    for (size_t at = 0; at < count; at++) {
        free((void *)inputs[at].shape);
        free((void *)inputs[at].data);
    }
    free(inputs);
    corten_model_free(model);
    return 0;
}

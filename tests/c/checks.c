/* Holds the library to its header. Run it in the folder where test_c_api.py has written the models. */

#include <corten.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

static bool fails(corten_error *error, corten_status status, const char *words) {
    bool fits = corten_error_status(error) == status && strstr(corten_error_message(error), words);
    if (!fits) fprintf(stderr, "got %d: %s\n", corten_error_status(error), corten_error_message(error));
    corten_error_free(error);
    return fits;
}

static corten_model *load(const char *path) {
    corten_model *model;
    EXPECT(fails(corten_model_load(path, NULL, &model), CORTEN_OK, ""));
    return model;
}

static const int64_t SHAPE[] = {2, 3};
static const float A[] = {1, 2, 3, 4, 5, 6}, B[] = {6, 5, 4, 3, 2, 1}, MINUS[] = {-5, -3, -1, 1, 3, 5};
static const corten_tensor INPUTS[] = {{"b", CORTEN_FLOAT32, 2, SHAPE, B, sizeof B},
                                       {"a", CORTEN_FLOAT32, 2, SHAPE, A, sizeof A}};

static void *subtract(void *model) {
    for (int call = 0; call < 200; call++) {
        corten_results *results;
        EXPECT(!corten_model_run(model, INPUTS, 2, &results) && corten_results_count(results) == 2);
        const corten_tensor *minus = corten_results_get(results, 0);
        EXPECT(minus == corten_results_find(results, "minus") && !strcmp(corten_results_get(results, 1)->name, "add"));
        EXPECT(minus->dtype == CORTEN_FLOAT32 && minus->rank == 2 && !memcmp(minus->shape, SHAPE, sizeof SHAPE));
        EXPECT(minus->bytes == sizeof MINUS && !memcmp(minus->data, MINUS, sizeof MINUS));
        EXPECT(!corten_results_get(results, 2) && !corten_results_find(results, "times"));
        corten_results_free(results);
    }
    return NULL;
}

static void threads_share_a_model(void) {
    corten_model *model = load("difference.onnx");
    pthread_t other;
    EXPECT(!pthread_create(&other, NULL, subtract, model));
    subtract(model);
    EXPECT(!pthread_join(other, NULL));
    corten_model_free(model);
}

static void a_saved_model_loads(void) {
    corten_model *model = load("difference.onnx");
    EXPECT(fails(corten_model_save(model, "missing/saved.corten"), CORTEN_ERROR_FILE, "missing"));
    EXPECT(!corten_model_save(model, "saved.corten"));
    corten_model_free(model);
    subtract(model = load("saved.corten"));
    corten_model_free(model);
}

static void ports_are_described(void) {
    corten_model *model = load("difference.onnx"), *echo = load("echo.onnx"), *quantized = load("quantized.tflite");
    const corten_port *b = corten_model_input(model, 1), *codes = corten_model_input(quantized, 0);
    EXPECT(corten_model_input_count(model) == 2 && corten_model_output_count(model) == 2);
    EXPECT(!strcmp(b->name, "b") && b->dtype == CORTEN_FLOAT32 && b->rank == 2);
    EXPECT(b->shape[0] == -1 && b->shape[1] == 3);
    EXPECT(!strcmp(b->axis_names[0], "rows") && !*b->axis_names[1] && b->scale == 0);
    EXPECT(b->has_shape && !b->is_optional && !b->is_sequence && !corten_model_input(echo, 0)->has_shape);
    EXPECT(!strcmp(corten_model_output(model, 1)->name, "add") && !corten_model_output(model, 2));
    EXPECT(codes->dtype == CORTEN_INT8 && codes->scale == 0.5 && codes->zero_point == -3);
    EXPECT(!strcmp(corten_model_metadata(model, "producer"), "builders") && !corten_model_metadata(model, "author"));
    EXPECT(corten_dtype_size(CORTEN_BFLOAT16) == 2 && corten_dtype_size(CORTEN_UINT64) == 8 && !corten_dtype_size(8));
    corten_model_free(model), corten_model_free(echo), corten_model_free(quantized);
}

static void results_outlive_the_bytes_the_input_and_the_model(void) {
    char bytes[1000];
    FILE *file = fopen("echo.onnx", "rb");
    size_t length = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    corten_model *model;
    corten_options options = {.backends = "reference, cpu", .threads = 1, .precision = "exact"};
    EXPECT(!corten_model_load_bytes(bytes, length, &options, &model));
    memset(bytes, 0, sizeof bytes);

    int64_t number = 7;
    corten_results *scalar, *empty;
    EXPECT(!corten_model_run(model, &(corten_tensor){"x", CORTEN_INT64, 0, NULL, &number, 8}, 1, &scalar));
    EXPECT(!corten_model_run(model, &(corten_tensor){"x", CORTEN_INT64, 1, (int64_t[]){0}, NULL, 0}, 1, &empty));
    number = 0;
    corten_model_free(model);
    EXPECT(*(const int64_t *)corten_results_get(scalar, 0)->data == 7 && corten_results_get(empty, 0)->bytes == 0);
    corten_results_free(scalar), corten_results_free(empty);
}

static void data_may_lie_at_any_address(void) {
    corten_model *model = load("difference.onnx");
    int64_t room[8];
    char *odd = memcpy((char *)room + 1, A, sizeof A);
    corten_tensor inputs[] = {INPUTS[0], {"a", CORTEN_FLOAT32, 2, SHAPE, odd, sizeof A}};
    corten_results *results;
    EXPECT(!corten_model_run(model, inputs, 2, &results));
    EXPECT(!memcmp(corten_results_get(results, 0)->data, MINUS, sizeof MINUS));
    corten_results_free(results);
    inputs[1].shape = memcpy(odd, SHAPE, sizeof SHAPE);
    EXPECT(fails(corten_model_run(model, inputs, 2, &results), CORTEN_ERROR_INPUT, "not aligned"));
    corten_model_free(model);
}

static float total_after_adding_one(const corten_model *add) {
    corten_results *results;
    corten_tensor ones = {"x0", CORTEN_FLOAT32, 1, SHAPE + 1, (float[]){1, 1, 1}, 12};
    EXPECT(!corten_model_run(add, &ones, 1, &results));
    float total = *(const float *)corten_results_get(results, 0)->data;
    corten_results_free(results);
    return total;
}

static void state_is_kept_until_reset(void) {
    corten_model *model = load("accumulator.tflite"), *add;
    EXPECT(fails(corten_model_signature(model, "sum", &add), CORTEN_ERROR_INPUT, "no signature") && !add);
    EXPECT(!corten_model_signature(model, "add", &add));
    corten_model_free(model);
    EXPECT(total_after_adding_one(add) == 11 && total_after_adding_one(add) == 12);
    EXPECT(!corten_model_reset(add) && total_after_adding_one(add) == 11);
    corten_model_free(add);
}

static void bad_models_are_errors(void) {
    corten_model *model;
    EXPECT(fails(corten_model_load("missing.onnx", NULL, &model), CORTEN_ERROR_FILE, "missing.onnx") && !model);
    EXPECT(fails(corten_model_load_bytes("text", 4, NULL, &model), CORTEN_ERROR_MODEL, "plain text"));
    EXPECT(fails(corten_model_load("unknown.onnx", NULL, &model), CORTEN_ERROR_UNSUPPORTED, "Levitate"));
    corten_options npu = {.backends = "npu"}, f8 = {.precision = "f8"};
    EXPECT(fails(corten_model_load("echo.onnx", &npu, &model), CORTEN_ERROR_BACKEND, "npu"));
    EXPECT(fails(corten_model_load("echo.onnx", &f8, &model), CORTEN_ERROR_INPUT, "f8"));
    EXPECT(fails(corten_model_load(NULL, NULL, &model), CORTEN_ERROR_INPUT, "null"));
    EXPECT(fails(corten_model_load("echo.onnx", NULL, NULL), CORTEN_ERROR_INPUT, "null"));
    EXPECT(!corten_model_input_count(NULL) && !corten_model_input(NULL, 0) && !corten_results_count(NULL));
    corten_model_free(NULL), corten_results_free(NULL), corten_error_free(NULL);
}

static void bad_tensors_are_errors(void) {
    corten_model *model = load("difference.onnx");
    corten_results *results;
    const struct {
        corten_tensor tensor;
        corten_status status;
        const char *words;
    } cases[] = {
        {{"c", CORTEN_FLOAT32, 2, SHAPE, A, 24}, CORTEN_ERROR_INPUT, "no input \"c\""},
        {{NULL, CORTEN_FLOAT32, 2, SHAPE, A, 24}, CORTEN_ERROR_INPUT, "name"},
        {{"a", CORTEN_INT32, 2, SHAPE, A, 24}, CORTEN_ERROR_INPUT, "expected float32 [rows, 3], got int32"},
        {{"a", 99, 2, SHAPE, A, 24}, CORTEN_ERROR_UNSUPPORTED, "99"},
        {{"a", CORTEN_FLOAT32, 2, SHAPE, A, 6}, CORTEN_ERROR_INPUT, "needs 24 bytes, but has 6"},
        {{"a", CORTEN_FLOAT32, 2, SHAPE, NULL, 24}, CORTEN_ERROR_INPUT, "needs 24 bytes, but has 0"},
        {{"a", CORTEN_FLOAT32, 2, NULL, A, 24}, CORTEN_ERROR_INPUT, "null"},
        {{"a", CORTEN_FLOAT32, 2, (int64_t[]){-1, 3}, A, 24}, CORTEN_ERROR_INPUT, "negative"},
        {{"a", CORTEN_FLOAT32, 2, (int64_t[]){INT64_MAX, 3}, A, 24}, CORTEN_ERROR_MEMORY, "too large"},
    };
    for (size_t at = 0; at < sizeof cases / sizeof *cases; at++) {
        corten_tensor inputs[] = {INPUTS[0], cases[at].tensor};
        EXPECT(fails(corten_model_run(model, inputs, 2, &results), cases[at].status, cases[at].words) && !results);
    }
    EXPECT(fails(corten_model_run(model, NULL, 0, &results), CORTEN_ERROR_INPUT, "missing input"));
    EXPECT(fails(corten_model_run(NULL, INPUTS, 2, &results), CORTEN_ERROR_INPUT, "null"));
    subtract(model);
    corten_model_free(model);
}

static void *request(void *cancel) {
    corten_cancel_request(cancel);
    return NULL;
}

static void calls_stop_and_memory_is_limited(void) {
    corten_model *model = load("countdown.onnx"), *other;
    corten_tensor endless = {"x", CORTEN_FLOAT32, 0, NULL, &(float){INFINITY}, 4}, brief = endless;
    brief.data = A + 3;
    corten_cancel *timeout = corten_cancel_new(0.05), *cancel = corten_cancel_new(INFINITY);
    corten_results *results;
    EXPECT(fails(corten_model_run_until(model, &endless, 1, timeout, &results), CORTEN_ERROR_TIMED_OUT, "50ms"));
    EXPECT(!corten_model_run_until(model, &brief, 1, cancel, &results));
    corten_results_free(results);
    pthread_t thread;
    EXPECT(!pthread_create(&thread, NULL, request, cancel));
    EXPECT(fails(corten_model_run_until(model, &endless, 1, cancel, &results), CORTEN_ERROR_CANCELLED, "cancelled"));
    EXPECT(!pthread_join(thread, NULL) && !results);

    corten_options stopped = {.cancel = cancel}, small = {.memory_limit = 1 << 20};
    EXPECT(fails(corten_model_load("countdown.onnx", &stopped, &other), CORTEN_ERROR_CANCELLED, "cancelled"));
    EXPECT(!corten_model_load("countdown.onnx", &small, &other));
    EXPECT(fails(corten_model_run(other, &endless, 1, &results), CORTEN_ERROR_MEMORY, "memory limit"));
    corten_cancel_free(timeout), corten_cancel_free(cancel), corten_model_free(model), corten_model_free(other);
}

int main(void) {
    threads_share_a_model();
    a_saved_model_loads();
    ports_are_described();
    results_outlive_the_bytes_the_input_and_the_model();
    data_may_lie_at_any_address();
    state_is_kept_until_reset();
    bad_models_are_errors();
    bad_tensors_are_errors();
    calls_stop_and_memory_is_limited();
    printf("%s %s\n", corten_version(), corten_backends());
    return 0;
}

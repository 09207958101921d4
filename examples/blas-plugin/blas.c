/* A Corten plug-in that sends float32 matmul and convolution to a CBLAS. docs/plugins.md says how to build it. */

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#if defined(WITH_MKL)
#include <mkl.h>
#elif defined(WITH_ACCELERATE)
#include <Accelerate/Accelerate.h>
#else
#include <cblas.h>
#endif

#include "corten_plugin.h"

/* A convolution gathers about this many floats of patches at a time. */
enum { BAND_FLOATS = 1 << 19, FEWEST_BAND_ROWS = 64, MOST_SPATIAL_AXES = 3 };

typedef corten_plugin_operand operand;
typedef corten_plugin_operation operation;

typedef struct {
    const float *data;
    ptrdiff_t rows, columns, down, across;
} matrix;

static bool fail(char *message, const char *cause) {
    snprintf(message, CORTEN_PLUGIN_MESSAGE_SIZE, "%s", cause);
    return false;
}

static ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }

static ptrdiff_t larger(ptrdiff_t a, ptrdiff_t b) { return a > b ? a : b; }

/* The number of positions along the first `axes` axes. */
static ptrdiff_t positions(const operand *x, size_t axes) {
    ptrdiff_t count = 1;
    while (axes--) count *= x->shape[axes];
    return count;
}

/* Where a row-major position along the first `axes` axes lies. */
static const float *at(const operand *x, size_t axes, ptrdiff_t position) {
    const float *data = x->data;
    for (; axes--; position /= x->shape[axes]) data += position % (ptrdiff_t)x->shape[axes] * x->strides[axes];
    return data;
}

/* Sees all axes but the last as rows, if one stride steps through them. */
static bool as_rows(const operand *x, matrix *seen) {
    *seen = (matrix){x->data, 1, x->shape[x->rank - 1], 0, x->strides[x->rank - 1]};
    for (size_t axis = x->rank - 1; axis--; seen->rows *= x->shape[axis]) {
        if (seen->rows == 1) seen->down = x->strides[axis];
        if (x->shape[axis] > 1 && x->strides[axis] != seen->rows * seen->down) return false;
    }
    return true;
}

static matrix transposed(matrix m) { return (matrix){m.data, m.columns, m.rows, m.across, m.down}; }

/* The distance between rows if BLAS can read them where they lie, or else 0. */
static int pitch(matrix m) {
    ptrdiff_t distance = m.rows > 1 ? m.down : larger(m.columns, 1);
    return (m.across == 1 || m.columns == 1) && distance >= m.columns && distance <= INT_MAX ? (int)distance : 0;
}

/* Copies a matrix to `*copy` if BLAS can read it neither by rows nor by columns. */
static bool make_readable(matrix *m, float **copy) {
    if (pitch(*m) || pitch(transposed(*m))) return true;
    if (!(*copy = calloc(m->rows, m->columns * sizeof(float)))) return false;
    for (ptrdiff_t row = 0; row < m->rows; row++) {
        for (ptrdiff_t column = 0; column < m->columns; column++) {
            (*copy)[row * m->columns + column] = m->data[row * m->down + column * m->across];
        }
    }
    *m = (matrix){*copy, m->rows, m->columns, m->columns, 1};
    return true;
}

/* Writes a * b in rows that are `down` apart. */
static bool multiply(matrix a, matrix b, float *result, ptrdiff_t down, char *message) {
    if (larger(larger(a.rows, a.columns), down) > INT_MAX) return fail(message, "a size is past BLAS's 32-bit limit");
    float *copies[2] = {NULL, NULL};
    bool readable = make_readable(&a, &copies[0]) && make_readable(&b, &copies[1]);
    int m = (int)a.rows, k = (int)a.columns, n = (int)b.columns;
    if (readable && m == 1 && pitch(a) && pitch(b)) {
        /* Some libraries multiply the old contents by beta even when it is zero. */
        memset(result, 0, n * sizeof(float));
        cblas_sgemv(CblasRowMajor, CblasTrans, k, n, 1, b.data, pitch(b), a.data, 1, 0, result, 1);
    } else if (readable) {
        cblas_sgemm(CblasRowMajor, pitch(a) ? CblasNoTrans : CblasTrans, pitch(b) ? CblasNoTrans : CblasTrans, m, n, k,
                    1, a.data, pitch(a) ? pitch(a) : pitch(transposed(a)), b.data,
                    pitch(b) ? pitch(b) : pitch(transposed(b)), 0, result, (int)down);
    }
    free(copies[0]);
    free(copies[1]);
    return readable || fail(message, "out of memory");
}

static matrix batch_member(const operand *x, ptrdiff_t member) {
    size_t rows = x->rank - 2;
    return (matrix){at(x, rows, member), x->shape[rows], x->shape[rows + 1], x->strides[rows], x->strides[rows + 1]};
}

static bool matmul(const operation *op, char *message) {
    const operand *a = &op->inputs[0], *b = &op->inputs[1];
    size_t leading = a->rank - 2;
    ptrdiff_t rows = a->shape[leading], columns = b->shape[leading + 1];
    float *result = op->result.data;

    /* Where every member has the same right operand, the batch is one tall product. */
    bool is_shared = true;
    for (size_t axis = 0; axis < leading; axis++) is_shared &= b->strides[axis] == 0 || b->shape[axis] == 1;
    matrix tall;
    if (is_shared && as_rows(a, &tall)) return multiply(tall, batch_member(b, 0), result, columns, message);

    for (ptrdiff_t member = 0; member < positions(a, leading); member++, result += rows * columns) {
        if (!multiply(batch_member(a, member), batch_member(b, member), result, columns, message)) return false;
    }
    return true;
}

typedef struct {
    size_t axes;
    ptrdiff_t kernel[MOST_SPATIAL_AXES], strides[MOST_SPATIAL_AXES], dilations[MOST_SPATIAL_AXES];
    ptrdiff_t before[MOST_SPATIAL_AXES];
} window;

/* Copies what the window covers from `axis` on, given its `corner`, and returns where the copy ends. `from` is NULL in
 * the padding. */
static float *copy_patch(const operand *image, const window *w, const ptrdiff_t *corner, size_t axis,
                         const float *from, ptrdiff_t channels, float *to) {
    if (axis == w->axes) {
        ptrdiff_t step = image->strides[axis + 1];
        if (!from) {
            memset(to, 0, channels * sizeof(float));
        } else if (step == 1) {
            memcpy(to, from, channels * sizeof(float));
        } else {
            for (ptrdiff_t channel = 0; channel < channels; channel++) to[channel] = from[channel * step];
        }
        return to + channels;
    }
    for (ptrdiff_t tap = 0; tap < w->kernel[axis]; tap++) {
        ptrdiff_t place = corner[axis] + tap * w->dilations[axis];
        bool is_inside = from && place >= 0 && place < (ptrdiff_t)image->shape[axis + 1];
        const float *next = is_inside ? from + place * image->strides[axis + 1] : NULL;
        to = copy_patch(image, w, corner, axis + 1, next, channels, to);
    }
    return to;
}

/* Each pixel's patch is a row, and the weights are already the matrix that those multiply. */
static bool conv(const operation *op, char *message) {
    const operand *image = &op->inputs[0], *result = &op->result;
    window w = {.axes = image->rank - 2};
    bool is_pointwise = true;
    for (size_t axis = 0; axis < w.axes; axis++) {
        w.kernel[axis] = (ptrdiff_t)corten_plugin_find(op, "kernel")[axis];
        w.strides[axis] = (ptrdiff_t)corten_plugin_find(op, "strides")[axis];
        w.dilations[axis] = (ptrdiff_t)corten_plugin_find(op, "dilations")[axis];
        w.before[axis] = (ptrdiff_t)corten_plugin_find(op, "before")[axis];
        is_pointwise &= w.kernel[axis] == 1 && w.strides[axis] == 1 && w.before[axis] == 0 &&
                        result->shape[axis + 1] == image->shape[axis + 1];
    }
    matrix weights, pixels;
    as_rows(&op->inputs[1], &weights);
    ptrdiff_t groups = (ptrdiff_t)*corten_plugin_find(op, "groups"), filters = weights.columns;
    if (is_pointwise && groups == 1 && as_rows(image, &pixels)) {
        return multiply(pixels, weights, result->data, filters, message);
    }

    ptrdiff_t depth = weights.rows, rows = positions(result, w.axes + 1), channels = image->shape[w.axes + 1] / groups;
    ptrdiff_t band = smaller(rows, larger(BAND_FLOATS / depth, FEWEST_BAND_ROWS));
    float *patches = malloc(band * depth * sizeof(float));
    bool is_right = patches || fail(message, "out of memory");
    for (ptrdiff_t group = 0; group < groups; group++) {
        matrix own = weights;
        own.columns = filters / groups;
        own.data += group * own.columns * weights.across;
        for (ptrdiff_t first = 0; is_right && first < rows; first += band) {
            matrix gathered = {patches, smaller(band, rows - first), depth, depth, 1};
            for (ptrdiff_t row = 0; row < gathered.rows; row++) {
                ptrdiff_t corner[MOST_SPATIAL_AXES], rest = first + row;
                for (size_t axis = w.axes; axis--; rest /= result->shape[axis + 1]) {
                    corner[axis] = rest % (ptrdiff_t)result->shape[axis + 1] * w.strides[axis] - w.before[axis];
                }
                const float *from = at(image, 1, rest) + group * channels * image->strides[w.axes + 1];
                copy_patch(image, &w, corner, 0, from, channels, patches + row * depth);
            }
            float *to = (float *)result->data + first * filters + group * own.columns;
            is_right = multiply(gathered, own, to, filters, message);
        }
    }
    free(patches);
    return is_right;
}

/* CBLAS has no call for this, so other libraries keep to their own settings. It holds for the whole process. */
static bool set_threads(size_t threads, void **state, char *message) {
    (void)threads, (void)state, (void)message;
#if defined(WITH_MKL)
    mkl_set_num_threads((int)threads);
#elif defined(OPENBLAS_VERSION)
    openblas_set_num_threads((int)threads);
#endif
    return true;
}

static bool supports(void *state, const operation *op) {
    (void)state;
    if (strcmp(op->result.dtype, "float32") != 0) return false;
    if (strcmp(op->kind, "matmul") == 0) return true;
    if (strcmp(op->kind, "conv") != 0) return false;
    /* A depthwise convolution would be one tiny product for each channel. */
    const operand *weights = &op->inputs[1];
    bool is_depthwise = *corten_plugin_find(op, "groups") > 1 && weights->shape[weights->rank - 2] == 1;
    matrix seen;
    return !is_depthwise && weights->rank - 2 <= MOST_SPATIAL_AXES && weights->is_constant && as_rows(weights, &seen);
}

static bool run(void *state, void *prepared, const operation *op, char *message) {
    (void)state, (void)prepared;
    return strcmp(op->kind, "matmul") == 0 ? matmul(op, message) : conv(op, message);
}

const corten_plugin *corten_plugin_table(uint32_t host_version) {
    static const corten_plugin table = {
        .version = CORTEN_PLUGIN_VERSION, .name = "blas", .open = set_threads, .supports = supports, .run = run};
    (void)host_version;
    return &table;
}

/* Read values out of JSON in place. No text, however damaged, leads outside its bytes. */
#include "app.h"

#include <stdio.h>

#define DEEPEST 32
#define LONGEST_NUMBER 64

static const cd_json absent;

static const char *after_spaces(const char *at, const char *end) {
    while (at < end && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t')) at++;
    return at;
}

static bool is_digit(char c) { return c >= '0' && c <= '9'; }

/* Whether it can be part of a number or of a word such as `true`. */
static bool is_bare(char c) {
    return is_digit(c) || ((c | 32) >= 'a' && (c | 32) <= 'z') || c == '+' || c == '-' || c == '.';
}

/* Where the value at `at` ends, or NULL if it is malformed. */
static const char *after_value(const char *at, const char *end, int depth) {
    if (at == end || depth > DEEPEST) return NULL;
    if (*at == '"') {
        for (at++; at < end && *at != '"'; at++)
            if (*at == '\\' && ++at == end) return NULL;
        return at < end ? at + 1 : NULL;
    }
    if (*at != '{' && *at != '[') {
        if (!is_bare(*at)) return NULL;
        while (at < end && is_bare(*at)) at++;
        return at;
    }
    char closing = *at == '{' ? '}' : ']';
    at = after_spaces(at + 1, end);
    if (at < end && *at == closing) return at + 1;
    for (bool is_key = closing == '}';; is_key = closing == '}' && !is_key) {
        if (is_key && (at == end || *at != '"')) return NULL;
        if (!(at = after_value(at, end, depth + 1)) || (at = after_spaces(at, end)) == end)
            return NULL;
        if (!is_key && *at == closing) return at + 1;
        if (*at != (is_key ? ':' : ',')) return NULL;
        at = after_spaces(at + 1, end);
    }
}

static bool reads(cd_json value, const char *text) {
    size_t length = strlen(text);
    return value.at && (size_t)(value.end - value.at) == length && !memcmp(value.at, text, length);
}

cd_json cd_json_parse(cd_bytes bytes) {
    const char *start = (const char *)bytes.data, *at = after_spaces(start, start + bytes.size);
    const char *end = after_value(at, start + bytes.size, 0);
    return end ? (cd_json){at, end} : absent;
}

/* Take a key or a value off `rest`, which starts at the bracket, comma or colon before it. */
static bool take(cd_json *rest, cd_json *item) {
    if (rest->end - rest->at < 2) return false;
    const char *at = after_spaces(rest->at + 1, rest->end), *end = after_value(at, rest->end, 0);
    if (!end) return false;
    *item = reads((cd_json){at, end}, "null") ? absent : (cd_json){at, end};
    rest->at = after_spaces(end, rest->end);
    return true;
}

static bool find(cd_json object, const char *key, cd_json *value) {
    if (!object.at || *object.at != '{') return false;
    for (cd_json name; take(&object, &name) && take(&object, value);)
        if (cd_json_is(name, key)) return true;
    return false;
}

cd_json cd_json_get(cd_json object, const char *key) {
    cd_json value;
    return find(object, key, &value) ? value : absent;
}

bool cd_json_has(cd_json object, const char *key) {
    cd_json value;
    return find(object, key, &value);
}

bool cd_json_next(cd_json *array, cd_json *item) {
    return array->at && array->end[-1] == ']' && take(array, item);
}

size_t cd_json_count(cd_json array) {
    size_t count = 0;
    for (cd_json item; cd_json_next(&array, &item);) count++;
    return count;
}

bool cd_json_is(cd_json value, const char *text) {
    return value.at && *value.at == '"' && reads((cd_json){value.at + 1, value.end - 1}, text);
}

bool cd_json_true(cd_json value) { return reads(value, "true"); }

/* strtod takes the decimal mark of the app's locale, so the point becomes part of the exponent. */
bool cd_json_number(cd_json value, double least, double most, double *number) {
    char text[LONGEST_NUMBER + 24] = {0}, *rest;
    if (!value.at || value.end - value.at > LONGEST_NUMBER) return false;
    memcpy(text, value.at, (size_t)(value.end - value.at));
    if (!is_digit(text[*text == '-'])) return false;
    char *mark = strpbrk(text, "eE"), *point = strchr(text, '.');
    long exponent = 0;
    if (mark) {
        exponent = strtol(mark + 1, &rest, 10);
        if (*rest || exponent < -999 || exponent > 999 || (point && point > mark)) return false;
        *mark = 0;
    }
    if (point) {
        exponent -= (long)strlen(point + 1);
        memmove(point, point + 1, strlen(point));
    }
    snprintf(text + strlen(text), 24, "e%ld", exponent);
    *number = strtod(text, &rest);
    return !*rest && *number >= least && *number <= most;
}

bool cd_json_int(cd_json value, int least, int most, int *number) {
    double real;
    if (!cd_json_number(value, least, most, &real) || real != floor(real)) return false;
    *number = (int)real;
    return true;
}

/* The code unit of an escape such as \u00e9 at `at`, or -1. */
static long code_unit(const char *at, const char *end) {
    char digits[5] = {0};
    if (end - at < 6 || at[0] != '\\' || at[1] != 'u') return -1;
    memcpy(digits, at + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? strtol(digits, NULL, 16) : -1;
}

static char *put_utf8(char *out, long point) {
    static const uint8_t leads[] = {0, 0xC0, 0xE0, 0xF0};
    int more = (point > 0x7F) + (point > 0x7FF) + (point > 0xFFFF);
    *out++ = (char)(leads[more] | point >> 6 * more);
    while (more--) *out++ = (char)(0x80 | (point >> 6 * more & 0x3F));
    return out;
}

char *cd_json_string(cd_json value) {
    static const char letters[] = "bfnrt", controls[] = "\b\f\n\r\t";
    if (!value.at || *value.at != '"') return NULL;
    char *text = malloc((size_t)(value.end - value.at)), *out = text;
    if (!text) return NULL;
    for (const char *at = value.at + 1, *end = value.end - 1; at < end;) {
        long point = code_unit(at, end);
        if (point >= 0) {
            long second = code_unit(at += 6, end);
            if (point >> 10 == 0x36 && second >= 0 && second >> 10 == 0x37) /* Two surrogates. */
                point = 0x10000 + ((point & 0x3FF) << 10 | (second & 0x3FF)), at += 6;
            out = put_utf8(out, point >> 11 == 0x1B ? 0xFFFD : point);
        } else if (*at == '\\') {
            const char *letter = memchr(letters, at[1], sizeof letters - 1);
            *out++ = letter ? controls[letter - letters] : at[1];
            at += 2;
        } else *out++ = *at++;
    }
    *out = 0;
    return text;
}

// A libopapi.so that computes nothing and writes down each aclnn call, so that torch_npu's own C++ runs in full.
// The build appends one OPERATOR(name) line for each aclnn operator that the wheel names.
#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

struct Object {
  bool is_tensor = false;
  int dtype = 0;
  std::vector<int64_t> shape;
  std::vector<Object*> items;
};

constexpr int kBool = 12;  // This is the aclDataType.

// The first arguments of a call that are not floating-point, whatever its real signature is.
constexpr int kArguments = 16;
#define PARAMETERS \
  void *a, void *b, void *c, void *d, void *e, void *f, void *g, void *h, void *i, void *j, void *k, void *l, \
      void *m, void *n, void *o, void *p

static std::set<void*> live;
static std::string journal, handed;

static Object* make() { return static_cast<Object*>(*live.insert(new Object).first); }

// The object itself is not freed, so that a stale address among the arguments never means a later tensor.
static int destroy(Object* object) {
  if (!object) return 0;
  for (Object* item : object->items) destroy(item);
  live.erase(object);
  return 0;
}

static void show(int position, Object* object) {
  if (!object) return;
  for (Object* item : object->items) show(position, item);
  if (!object->is_tensor || std::count(object->shape.begin(), object->shape.end(), 0)) return;
  journal += " " + std::to_string(position) + ":" + std::to_string(object->dtype) + ":";
  journal += std::to_string(object->shape.size());
}

static int record(const char* name, void** arguments) {
  journal += name;
  for (int position = 0; position < kArguments; ++position)
    if (live.count(arguments[position])) show(position, static_cast<Object*>(arguments[position]));
  journal += "\n";
  return 0;
}

extern "C" {
// The calls since the last time, a line each: the name, then "position:dtype:rank" for each tensor that is not empty.
const char* takeJournal() {
  handed.swap(journal);
  journal.clear();
  return handed.c_str();
}

Object* aclCreateTensor(const int64_t* shape, uint64_t rank, int dtype, const int64_t* /*strides*/, int64_t offset,
                        int /*format*/, const int64_t* /*storage_shape*/, uint64_t /*storage_rank*/, char* data) {
  // A boolean scalar reads as true, so that op-plugin's checks of values, such as std >= 0, let the call through.
  if (dtype == kBool && rank == 0 && data) data[offset] = 1;
  Object* tensor = make();
  *tensor = {true, dtype, {shape, shape + rank}, {}};
  return tensor;
}

Object* aclCreateTensorList(Object** items, uint64_t count) {
  Object* list = make();
  list->items.assign(items, items + count);
  return list;
}

int aclGetViewShape(Object* tensor, int64_t** shape, uint64_t* rank) {
  *rank = tensor->shape.size();
  *shape = new int64_t[*rank + 1];
  std::copy(tensor->shape.begin(), tensor->shape.end(), *shape);
  return 0;
}

int aclDestroyTensor(Object* object) { return destroy(object); }
int aclDestroyTensorList(Object* object) { return destroy(object); }

// The older interface. CANN's open source has no lists for it, so only the name is written down.
int aclopCompileAndExecute(const char* name) {
  journal += std::string("aclop") + name + "\n";
  return 0;
}
int aclopCompileAndExecuteV2(const char* name) { return aclopCompileAndExecute(name); }
}

#define PLAIN(kind) \
  extern "C" Object* aclCreate##kind() { return make(); } \
  extern "C" int aclDestroy##kind(Object* object) { return destroy(object); }
PLAIN(Scalar) PLAIN(ScalarList) PLAIN(IntArray) PLAIN(FloatArray) PLAIN(BoolArray)

#define OPERATOR(name) \
  extern "C" int name##GetWorkspaceSize(PARAMETERS) { \
    void* arguments[kArguments] = {a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p}; \
    return record(#name, arguments); \
  } \
  extern "C" int name() { return 0; }

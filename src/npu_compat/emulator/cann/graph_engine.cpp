// torch_npu 2.5.1 and 2.6.0 describe some operators to CANN's graph engine while they load. No graph is ever built
// here, so the descriptions are dropped. The declarations only have to give the same symbols as CANN's.
#include <functional>
#include <memory>

namespace ge {
struct AscendString {
  AscendString(const char*);
  std::shared_ptr<void> text;  // torch_npu has the destructor inline, so this member must be initialised.
};
AscendString::AscendString(const char*) {}

struct Operator {
  Operator(const char*, const char*);
  Operator(const AscendString&, const AscendString&);
  virtual ~Operator() = default;
  void AttrRegister(const char*, bool);
  void AttrRegister(const char*, long);
  void RequiredAttrRegister(const char*);
  void InputRegister(const char*);
  void OutputRegister(const char*);
  void DynamicInputRegister(const char*, unsigned, bool);
  void DynamicInputRegisterByIndex(const char*, unsigned, unsigned long);
  std::shared_ptr<void> description;
};
Operator::Operator(const char*, const char*) {}
Operator::Operator(const AscendString&, const AscendString&) {}
void Operator::AttrRegister(const char*, bool) {}
void Operator::AttrRegister(const char*, long) {}
void Operator::RequiredAttrRegister(const char*) {}
void Operator::InputRegister(const char*) {}
void Operator::OutputRegister(const char*) {}
void Operator::DynamicInputRegister(const char*, unsigned, bool) {}
void Operator::DynamicInputRegisterByIndex(const char*, unsigned, unsigned long) {}

struct OperatorCreatorRegister {
  OperatorCreatorRegister(const char*, const std::function<Operator(const AscendString&)>&);
};
OperatorCreatorRegister::OperatorCreatorRegister(const char*, const std::function<Operator(const AscendString&)>&) {}
}  // namespace ge

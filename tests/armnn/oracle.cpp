// Drives Arm NN for the tests. Tensors are raw bytes, one after the other in the order of the names.
//
//   oracle convert MODEL.tflite MODEL.armnn
//   oracle run MODEL.armnn INPUTS OUTPUTS NAME... -- NAME...

#include <armnn/ArmNN.hpp>
#include <armnnDeserializer/IDeserializer.hpp>
#include <armnnSerializer/ISerializer.hpp>
#include <armnnTfLiteParser/ITfLiteParser.hpp>
#include <fstream>
#include <iostream>
#include <list>

static void convert(const char *from, const char *to) {
    auto network = armnnTfLiteParser::ITfLiteParser::Create()->CreateNetworkFromBinaryFile(from);
    auto serializer = armnnSerializer::ISerializer::Create();
    serializer->Serialize(*network);
    std::ofstream file(to, std::ios::binary);
    serializer->SaveSerializedToStream(file);
}

static void run(char **arguments) {
    std::ifstream model(arguments[0], std::ios::binary), given(arguments[1], std::ios::binary);
    auto reader = armnnDeserializer::IDeserializer::Create();
    auto network = reader->CreateNetworkFromBinary(model);
    armnn::IRuntime::CreationOptions options;
    options.m_DynamicBackendsPath = BACKENDS;
    auto runtime = armnn::IRuntime::Create(options);
    armnn::NetworkId id;
    runtime->LoadNetwork(id, armnn::Optimize(*network, {"CpuRef"}, runtime->GetDeviceSpec()));

    armnn::InputTensors inputs;
    armnn::OutputTensors outputs;
    std::list<std::vector<char>> arrays, results;
    char **name = arguments + 3;
    for (; std::string(*name) != "--"; name++) {
        auto [binding, info] = reader->GetNetworkInputBindingInfo(0, *name);
#if ARMNN_MAJOR_VERSION > 22
        info.SetConstant();
#endif
        given.read(arrays.emplace_back(info.GetNumBytes()).data(), info.GetNumBytes());
        inputs.emplace_back(binding, armnn::ConstTensor(info, arrays.back().data()));
    }
    while (*++name) {
        auto [binding, info] = reader->GetNetworkOutputBindingInfo(0, *name);
        outputs.emplace_back(binding, armnn::Tensor(info, results.emplace_back(info.GetNumBytes()).data()));
    }
    if (runtime->EnqueueWorkload(id, inputs, outputs) != armnn::Status::Success) throw std::runtime_error("no result");
    std::ofstream file(arguments[2], std::ios::binary);
    for (auto &result : results) file.write(result.data(), result.size());
}

int main(int, char **arguments) try {
    std::string(arguments[1]) == "convert" ? convert(arguments[2], arguments[3]) : run(arguments + 2);
} catch (const std::exception &error) {
    std::cerr << error.what() << "\n";
    return 1;
}

#include "tools/graphopt/completion.hpp"

#include <fmt/format.h>

#include "pipeline/pass.hpp"
#include "support/text.hpp"

namespace graphopt::cli {
namespace {

// Bash cuts words at `=`, so the script reads the line itself.
constexpr std::string_view kScript = R"(_graphopt() {{
  local line=${{COMP_LINE:0:COMP_POINT}} word=$2 flags words=
  case ${{COMP_WORDS[1]}} in
{flags}    *) flags='{rewriting}' ;;
  esac
  if [[ $line =~ --passes[=\ ].*\{{[^}}]*$ ]]; then
    local pass=${{line%\{{*}}
    case ${{pass##*[=,\ \'\"]}} in
{options}    esac
    compopt -o nospace 2>/dev/null
    COMPREPLY=($(compgen -W "$words" -- "${{word##*[{{ ]}}"))
    COMPREPLY=("${{COMPREPLY[@]/#/${{word%"${{word##*[{{ ]}}"}}}}")
  elif [[ $line =~ --(passes|help-pass)[=\ ]([^\ {{]|\{{[^}}]*\}})*$ ]]; then
    word=${{word#=}}
    COMPREPLY=($(compgen -P "${{word%"${{word##*,}}"}}" -W '{passes}' -- "${{word##*,}}"))
  elif [[ $word == -* ]]; then
    COMPREPLY=($(compgen -W "$flags" -- "$word"))
  elif ((COMP_CWORD == 1)); then
    COMPREPLY=($(compgen -W '{commands}' -- "$word"))
  fi
}}
complete -o default -F _graphopt graphopt
)";

}  // namespace

std::string completion_script(const std::map<std::string, std::vector<std::string>>& flags) {
  std::string flag_cases;
  std::string option_cases;
  std::vector<std::string> commands;
  std::vector<std::string> passes;
  for (const auto& [command, names] : flags) {
    if (command.empty()) continue;
    commands.push_back(command);
    flag_cases += fmt::format("    {}) flags='{}' ;;\n", command, join(names, " "));
  }
  for (const Pass& pass : all_passes()) {
    std::vector<std::string> options;
    for (const OptionSpec& option : pass.options)
      options.push_back(option.name + (option.kind == OptionSpec::Kind::Flag ? "" : "="));
    passes.push_back(pass.name);
    option_cases += fmt::format("      {}) words='{}' ;;\n", pass.name, join(options, " "));
  }
  return fmt::format(fmt::runtime(kScript), fmt::arg("flags", flag_cases),
                     fmt::arg("rewriting", join(flags.at(""), " ")), fmt::arg("options", option_cases),
                     fmt::arg("passes", join(passes, " ")), fmt::arg("commands", join(commands, " ")));
}

}  // namespace graphopt::cli

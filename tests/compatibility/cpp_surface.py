# SPDX-License-Identifier: Apache-2.0
"""Turns each public header, as Clang parses it, into a source that uses all its public names.

Macros and calls of templates are left to templates.cpp. The output uses checks.hpp.
"""

import json
import re
import subprocess

ARITHMETIC = re.compile(r"int|std::(size_t|u?int\d+_t)")
TYPES = "CXXRecordDecl", "EnumDecl", "TypeAliasDecl"


def _namespaces(header, include_folders):
    """Yields the declarations of `namespace tensorlease` that a header has or includes."""
    command = ["clang++-14", "-std=c++20", "-fsyntax-only", "-w", "-xc++", header]
    command += ["-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=tensorlease"]
    command += [f"-I{folder}" for folder in include_folders]
    text = subprocess.check_output(command, text=True, timeout=300)
    for start in re.finditer(r"(?m)^\{", text):
        node = json.JSONDecoder().raw_decode(text, start.start())[0]
        if node["kind"] == "NamespaceDecl" and node["name"] == "tensorlease":
            yield node


def _children(node, kind):
    return [child for child in node.get("inner", []) if child["kind"] == kind]


def _public_members(node):
    is_public = node.get("tagUsed") != "class"
    for child in node.get("inner", []):
        if child["kind"] == "AccessSpecDecl":
            is_public = child["access"] == "public"
        elif child["kind"] == "FriendDecl":
            yield from _children(child, "FunctionDecl")
        elif is_public and not child.get("isImplicit") and not child.get("explicitlyDeleted"):
            yield child


def _value(type_name):
    # Braces make it an error if a parameter becomes narrower.
    return (
        f"{{value<{type_name}>()}}" if ARITHMETIC.fullmatch(type_name) else f"value<{type_name}>()"
    )


def _calls(node, owner):
    """Calls a function with each number of arguments that it takes."""
    name, signature = node["name"], node["type"]["qualType"]
    result, qualifiers = re.fullmatch(r"(.*?) ?\(.*\)([a-z ]*)", signature).groups()
    parameters = _children(node, "ParmVarDecl")
    types = [parameter["type"]["qualType"] for parameter in parameters]
    required = sum("init" not in parameter for parameter in parameters)
    instance = f"value<{'const ' if 'const' in qualifiers else ''}{owner}&>()"
    for count in range(required, len(types) + 1):
        arguments = ", ".join(map(_value, types[:count]))
        if node["kind"] == "CXXConstructorDecl":
            call, result = f"{owner}({arguments})", owner
        elif node["kind"] == "CXXConversionDecl":
            call = f"static_cast<{result}>({instance})"
        elif name == "operator==":
            call = " == ".join(map(_value, types))
        elif node["kind"] == "FunctionDecl" or node.get("storageClass") == "static":
            call = f"{owner}::{name}({arguments})"
        else:
            call = f"{instance}.{name}({arguments})"
        yield f"CALL(({call}), {result});"
        if "noexcept" in qualifiers:
            yield f"static_assert(noexcept({call}));"


def _class(node, name, source):
    members = list(_public_members(node))
    yield f"static_assert(sizeof({name}) > 0);"
    for base in node.get("bases", []):
        yield f"static_assert(std::is_convertible_v<{name}*, {base['type']['qualType']}*>);"
    if node["definitionData"].get("isPolymorphic"):
        yield f'(void){name}("what went wrong").what();'
    for member in members:
        if member["kind"] in TYPES:
            yield f"using {member['name']} [[maybe_unused]] = {name}::{member['name']};"
    for member in members:
        yield from _declaration(member, name, source, is_member=True)
    if node["definitionData"].get("isAggregate"):
        fields = {each["name"]: each["type"]["qualType"] for each in _children(node, "FieldDecl")}
        # Fields may be added only at the end, since programs also give them by position.
        values = [f"value<{field_type}>()" for field_type in fields.values()]
        designated = [f".{field} = {value}" for field, value in zip(fields, values, strict=True)]
        yield from (f"(void){name}{{{', '.join(each)}}};" for each in (values, designated))


def _declaration(node, owner, source, is_member=False):
    name = f"{owner}::{node.get('name')}"
    declared_type = node.get("type", {}).get("qualType")
    match node["kind"]:
        case "NamespaceDecl" if node["name"] != "detail":
            yield f"using namespace {name};"
            for member in _public_members(node):
                yield from _declaration(member, name, source)
        case "CXXRecordDecl" if node.get("completeDefinition"):
            yield "{"
            yield from (f"  {line}" for line in _class(node, name, source))
            yield "}"
        case "EnumDecl":
            number = -1
            for constant in _children(node, "EnumConstantDecl"):
                given = re.search(r'"value": "(-?\d+)"', json.dumps(constant))
                number = int(given[1]) if given else number + 1
                yield f"static_assert(static_cast<int>({name}::{constant['name']}) == {number});"
        case "TypeAliasDecl" | "FieldDecl" as kind:
            found = name if kind == "TypeAliasDecl" else f"decltype({name})"
            yield f"static_assert(std::is_same_v<{found}, {declared_type}>);"
        case "VarDecl":
            start = node["loc"]["offset"] + node["loc"]["tokLen"]
            initializer = source[start : source.index(b";", start)].decode()
            yield f"{{ constexpr {declared_type} expected{initializer};"
            yield f"  static_assert(std::is_same_v<decltype({name}), decltype(expected)>);"
            yield f"  static_assert({name} == expected); }}"
        case "FunctionTemplateDecl" if not is_member:
            yield f"using {name};"
        case "FunctionDecl" | "CXXMethodDecl" | "CXXConstructorDecl" | "CXXConversionDecl":
            yield from _calls(node, owner)


def _mentions(namespaces):
    """For a header that only includes others: names everything that they declare."""
    for namespace in namespaces:
        for node in _public_members(namespace):
            if node["kind"] != "NamespaceDecl" and "name" in node:
                yield f"using tensorlease::{node['name']};"


def extract(header, include_folders):
    """The lines of the source. There are none if the header declares only `detail` names."""
    namespaces = list(_namespaces(header, include_folders))
    own = [namespace for namespace in namespaces if "includedFrom" not in namespace["loc"]]
    members = [node for namespace in own for node in _public_members(namespace)]
    body = [
        line for node in members for line in _declaration(node, "tensorlease", header.read_bytes())
    ]
    if own and not body:
        return []
    body = ["using namespace tensorlease;", *body] if own else dict.fromkeys(_mentions(namespaces))
    return [
        f"#include <tensorlease/{header.name}>",
        "",
        '#include "checks.hpp"',
        "",
        f"void use_{header.stem}_header() {{",
        *(f"  {line}" for line in body),
        "}",
    ]

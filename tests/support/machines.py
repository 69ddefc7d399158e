"""Made-up system files and DIMM tables, for hardware that no capture covers."""

from mtptune.probe.cpulist import format_list

CPU = "sys/devices/system/cpu"
NODE = "sys/devices/system/node"
AVX2 = "lm avx avx2 fma f16c"


def write_files(root, files):
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return root


def linux_files(*, sockets=1, cores=4, smt=2, model="Intel(R) Xeon(R) CPU E5-2680 v4", flags=AVX2, gib=64):
    """`cores` is for each socket. Second threads are numbered after all the first ones."""
    total = sockets * cores
    files = {
        f"{CPU}/online": f"0-{total * smt - 1}",
        "proc/meminfo": f"MemTotal: {int(gib * 0.98 * 2**20)} kB\nMemAvailable: {gib * 2**19} kB",
        "proc/cpuinfo": "\n".join(
            f"processor\t: {cpu}\nmodel name\t: {model}\nflags\t\t: {flags}\n" for cpu in range(total * smt)
        ),
    }
    for socket in range(sockets):
        members = [cpu for cpu in range(total * smt) if cpu % total // cores == socket]
        files[f"{NODE}/node{socket}/cpulist"] = format_list(members)
        files[f"{NODE}/node{socket}/meminfo"] = f"Node {socket} MemTotal: {gib * 2**20 // sockets} kB"
        files[f"{NODE}/node{socket}/distance"] = " ".join(
            "10" if n == socket else "21" for n in range(sockets)
        )
        for cpu in members:
            siblings = range(cpu % total, total * smt, total)
            files[f"{CPU}/cpu{cpu}/topology/physical_package_id"] = socket
            files[f"{CPU}/cpu{cpu}/topology/thread_siblings_list"] = format_list(siblings)
    return files


def dmidecode_text(
    slots, *, system="Maker Board", cpu=None, sockets=1, size="16 GB", kind="DDR4", speed=2400
):
    """`slots` is a comma-separated list of `locator` or `locator|bank`; a leading * marks a filled one."""
    records = [(1, f"System Information\n\tManufacturer: {system}")]
    if cpu:
        records += [(4, f"Processor Information\n\tVersion: {cpu}\n\tStatus: Populated, Enabled")] * sockets
    for slot in slots.split(","):
        locator, _, bank = slot.strip().lstrip("*").partition("|")
        fields = {
            "Data Width": "64 bits",
            "Size": size if "*" in slot else "No Module Installed",
            "Locator": locator,
            "Bank Locator": bank or "Not Specified",
            "Type": kind,
            "Speed": f"{speed} MT/s",
            "Configured Memory Speed": f"{speed} MT/s",
        }
        records.append(
            (17, "Memory Device\n" + "\n".join(f"\t{key}: {value}" for key, value in fields.items()))
        )
    return "# dmidecode 3.7\n\n" + "".join(
        f"Handle 0x{handle:04X}, DMI type {number}, 40 bytes\n{body}\n\n"
        for handle, (number, body) in enumerate(records)
    )

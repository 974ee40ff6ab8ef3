// A reply of /graph, indexed. A scope is the main graph, or the body of an If, a Loop or a Scan.

export const isBody = (attribute) => Array.isArray(attribute?.nodes);

export class Graph {
  nodes = new Map();
  values = new Map();
  #scopes = new Map();

  constructor(reply) {
    this.reply = reply;
    this.main = this.#index(reply, null, null, null);
  }

  #index(body, outer, owner, attribute) {
    const scope = { body, outer, owner, attribute };
    this.#scopes.set(body, scope);
    // Two bodies may use one name, so each scope has its own values too.
    scope.values = new Map(body.values.map((value) => [value.name, { ...value, scope }]));
    for (const [name, value] of scope.values) if (!this.values.has(name)) this.values.set(name, value);
    for (const node of body.nodes) {
      this.nodes.set(node.name, { ...node, scope });
      for (const [name, held] of Object.entries(node.attributes))
        if (isBody(held)) this.#index(held, scope, node.name, name);
    }
    return scope;
  }

  /** The nodes and values of all scopes. */
  get items() {
    return [...this.nodes.values(), ...this.#scopes.values().flatMap(({ values }) => values.values())];
  }

  /** Whether a node or a value is this graph's own. */
  has({ scope }) {
    return this.#scopes.has(scope.body);
  }

  scopeOf(body) {
    return this.#scopes.get(body);
  }

  /** The node that a run's step belongs to: a step inside a local function is CALL/NODE. */
  nodeOfStep(name) {
    while (!this.nodes.has(name) && name.includes("/")) name = name.slice(0, name.lastIndexOf("/"));
    return this.nodes.get(name);
  }

  /** The node's name, and those of the nodes whose bodies hold it. */
  enclosing(node) {
    return [node.name, ...(node.scope.owner === null ? [] : this.enclosing(this.nodes.get(node.scope.owner)))];
  }
}

export const valueIn = (scope, name) => scope && (scope.values.get(name) ?? valueIn(scope.outer, name));

/** A node's inputs, and the outer values that its bodies use. */
export function reads(node) {
  const captured = Object.values(node.attributes)
    .filter(isBody)
    .flatMap((body) => {
      const own = new Set(body.values.map(({ name }) => name));
      return body.nodes.flatMap(reads).filter((name) => !own.has(name));
    });
  return [...new Set([...node.inputs, ...captured])].filter(Boolean);
}
